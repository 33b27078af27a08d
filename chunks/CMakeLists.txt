spillway_folder(chunks)
target_link_libraries(spillway_chunks PUBLIC spillway_runtime PRIVATE PkgConfig::xxhash nlohmann_json::nlohmann_json)

spillway_folder(chunks)
target_link_libraries(spillway_chunks PUBLIC spillway_runtime PRIVATE nlohmann_json::nlohmann_json)
set_source_files_properties(tiers/chunk_manager.cpp PROPERTIES COMPILE_OPTIONS "-O3;-fno-trapping-math")

spillway_folder(models)
target_link_libraries(spillway_models PUBLIC spillway_runtime PRIVATE nlohmann_json::nlohmann_json)
set_source_files_properties(adapters/merge.cpp hf/identity.cpp hf/precast_base.cpp hf/rounding.cpp PROPERTIES COMPILE_OPTIONS -O3)

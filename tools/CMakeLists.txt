spillway_folder(tools)
target_link_libraries(spillway_tools
  PUBLIC spillway_optim spillway_models
  PRIVATE CLI11::CLI11 nlohmann_json::nlohmann_json PkgConfig::xxhash)
target_compile_definitions(spillway_tools PRIVATE SPILLWAY_VERSION="${PROJECT_VERSION}")
include(python/embed.cmake)
spillway_embed_python(spillway_tools)
include(reports/page/embed.cmake)
spillway_embed_trace_page(spillway_tools)

add_executable(spillway main.cpp)
target_link_libraries(spillway PRIVATE spillway_tools)
if(TARGET PkgConfig::jemalloc)
  target_link_libraries(spillway PRIVATE -Wl,--push-state,--no-as-needed PkgConfig::jemalloc -Wl,--pop-state)
endif()

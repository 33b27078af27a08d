spillway_folder(tools)
target_link_libraries(spillway_tools PUBLIC spillway_optim PRIVATE CLI11::CLI11 nlohmann_json::nlohmann_json)
target_compile_definitions(spillway_tools PRIVATE SPILLWAY_VERSION="${PROJECT_VERSION}")

add_executable(spillway main.cpp)
target_link_libraries(spillway PRIVATE spillway_tools)
if(TARGET PkgConfig::jemalloc)
  target_link_libraries(spillway PRIVATE -Wl,--push-state,--no-as-needed PkgConfig::jemalloc -Wl,--pop-state)
endif()

if(NOT SPILLWAY_SANITIZE)
  add_subdirectory(python)
endif()

spillway_folder(optim)
target_link_libraries(spillway_optim PUBLIC spillway_placement spillway_models PRIVATE nlohmann_json::nlohmann_json)
set_property(SOURCE session/machine_profile.cpp PROPERTY COMPILE_DEFINITIONS SPILLWAY_VERSION="${PROJECT_VERSION}")
include(data/python/embed.cmake)
spillway_embed_python(spillway_optim)

set_property(SOURCE update/update.cpp PROPERTY COMPILE_OPTIONS -fno-trapping-math)
if(NOT SPILLWAY_SANITIZE)
  set_property(SOURCE update/update.cpp APPEND PROPERTY COMPILE_OPTIONS -O3
    # Interleaves the long chains of each step, which compact moments need.
    "$<$<CXX_COMPILER_ID:GNU>:-fschedule-insns;-fsched-pressure>")
endif()

find_package(GTest REQUIRED)
include(GoogleTest)

file(GLOB support_sources CONFIGURE_DEPENDS support/*.cpp)
add_library(spillway_test_support STATIC ${support_sources})
target_link_libraries(spillway_test_support PUBLIC spillway_optim spillway_models GTest::gmock nlohmann_json::nlohmann_json)
target_compile_definitions(spillway_test_support PRIVATE
  SPILLWAY_FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/fixtures" SPILLWAY_PROGRAM="$<TARGET_FILE:spillway>")
target_compile_options(spillway_test_support PUBLIC -O0) # Assertions compile three times as fast unoptimised.
set_source_files_properties(support/table.cpp PROPERTIES COMPILE_OPTIONS -O2) # The references spend their time here.

# Stands in for NVIDIA's driver where a test puts its folder on the library path.
add_library(fake_driver SHARED fake_driver/driver.cpp)
set_target_properties(fake_driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY fake_driver)

# A program named <label>_tests, whose tests have that label in ctest.
function(spillway_tests label)
  list(TRANSFORM ARGN APPEND /*.cpp)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${ARGN})
  add_executable(${label}_tests ${sources})
  target_link_libraries(${label}_tests PRIVATE spillway_test_support GTest::gtest_main)
  gtest_discover_tests(${label}_tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES
                       PROPERTIES LABELS ${label} TIMEOUT 600)
endfunction()

foreach(folder runtime chunks placement models tools parallel end_to_end)
  spillway_tests(${folder} ${folder})
endforeach()
spillway_tests(optim optim/update optim/session)
spillway_tests(run optim/run optim/library)
spillway_tests(data optim/data)
target_link_libraries(tools_tests PRIVATE spillway_tools)
foreach(label runtime data tools parallel end_to_end) # The others can be built, and sanitized, without the program.
  add_dependencies(${label}_tests spillway)
endforeach()

add_dependencies(runtime_tests fake_driver)
set_property(SOURCE runtime/ranks/gpu_choice_test.cpp PROPERTY COMPILE_DEFINITIONS
             SPILLWAY_FAKE_DRIVER="${CMAKE_CURRENT_BINARY_DIR}/fake_driver")

# One test a file of tests/python, with the label python.
if(TARGET _native)
  file(GLOB files CONFIGURE_DEPENDS python/*_test.py)
  foreach(file ${files})
    get_filename_component(name ${file} NAME_WE)
    add_test(NAME python.${name} COMMAND ${SPILLWAY_MODULE_PYTHON} -B -m pytest -q -rs -p no:cacheprovider ${file})
    set_tests_properties(python.${name} PROPERTIES
      LABELS python TIMEOUT 600 ENVIRONMENT PYTHONPATH=${PROJECT_BINARY_DIR}/python)
  endforeach()
endif()

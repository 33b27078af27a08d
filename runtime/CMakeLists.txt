spillway_folder(runtime)
target_link_libraries(spillway_runtime
  PUBLIC fmt::fmt Threads::Threads ${CMAKE_DL_LIBS}
  PRIVATE TBB::tbb PkgConfig::hwloc PkgConfig::mpi PkgConfig::openblas PkgConfig::xxhash nlohmann_json::nlohmann_json)
set_property(SOURCE cuda/lazy/libraries.cpp PROPERTY COMPILE_DEFINITIONS ${SPILLWAY_GPU_LIBRARY_FOLDERS})

file(GLOB vectorised CONFIGURE_DEPENDS base/dtype.cpp base/quantise.cpp cpu/*.cpp)
set_source_files_properties(${vectorised} PROPERTIES COMPILE_OPTIONS "-O3;-fno-trapping-math")

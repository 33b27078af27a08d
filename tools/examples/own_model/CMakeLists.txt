cmake_minimum_required(VERSION 3.22)
project(own_model LANGUAGES CXX)

find_package(spillway 0.1 REQUIRED)
add_executable(own_model main.cpp)
target_link_libraries(own_model PRIVATE spillway::spillway)

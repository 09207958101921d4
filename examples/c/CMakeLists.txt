cmake_minimum_required(VERSION 3.16)
project(corten_example C)

find_package(corten 0.1 REQUIRED)

add_executable(run run.c)
target_link_libraries(run corten::corten)

add_executable(run_static run.c)
target_link_libraries(run_static corten::static)

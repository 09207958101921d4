# find_package(corten) gives the targets corten::corten, which is shared, and corten::static.
if(TARGET corten::corten)
  return()
endif()

include(CMakeFindDependencyMacro)
find_dependency(Threads)
get_filename_component(_corten "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)

add_library(corten::corten SHARED IMPORTED)
set_target_properties(corten::corten PROPERTIES
  IMPORTED_LOCATION "${_corten}/lib/libcorten${CMAKE_SHARED_LIBRARY_SUFFIX}"
  INTERFACE_INCLUDE_DIRECTORIES "${_corten}/include")

add_library(corten::static STATIC IMPORTED)
set_target_properties(corten::static PROPERTIES
  IMPORTED_LOCATION "${_corten}/lib/libcorten.a"
  INTERFACE_INCLUDE_DIRECTORIES "${_corten}/include"
  INTERFACE_LINK_LIBRARIES "Threads::Threads;${CMAKE_DL_LIBS};m")

unset(_corten)

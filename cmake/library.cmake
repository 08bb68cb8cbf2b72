# Joins the layers into the one shared library that users link, and installs it.
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

# scripts/wheels installs the library and the command once, and then builds a module for each Python
# with this variable set to their prefix.
if(TENSORLEASE_PREBUILT)
  find_package(tensorlease ${PROJECT_VERSION} EXACT CONFIG REQUIRED
    PATHS ${TENSORLEASE_PREBUILT} NO_DEFAULT_PATH)
  install(PROGRAMS $<TARGET_FILE:tensorlease::tensorlease> DESTINATION tensorlease COMPONENT wheel
    RENAME $<TARGET_SONAME_FILE_NAME:tensorlease::tensorlease>)
  install(PROGRAMS ${TENSORLEASE_PREBUILT}/bin/tensorlease DESTINATION ${SKBUILD_SCRIPTS_DIR}
    COMPONENT wheel)
  return()
endif()

set(layers core ipc cuda)
set(objects tensorlease_core tensorlease_proto tensorlease_ipc tensorlease_cuda)

add_library(tensorlease SHARED)
add_library(tensorlease::tensorlease ALIAS tensorlease)
target_link_libraries(tensorlease PRIVATE ${objects})
target_compile_features(tensorlease PUBLIC cxx_std_20)
# Fork handlers and loop threads point into the library, so it must never be unloaded.
target_link_options(tensorlease PRIVATE LINKER:-z,nodelete)
set_target_properties(tensorlease PROPERTIES
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
foreach(layer IN LISTS layers)
  target_include_directories(tensorlease PUBLIC
    $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/${layer}/include>)
  install(DIRECTORY ${layer}/include/tensorlease TYPE INCLUDE)
endforeach()

# This static library has the same objects and their internal headers, for code that needs the
# internals. A program must never link both libraries.
add_library(tensorlease_internal STATIC EXCLUDE_FROM_ALL)
target_link_libraries(tensorlease_internal PUBLIC ${objects})

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/tensorlease)
install(TARGETS tensorlease EXPORT tensorlease INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(EXPORT tensorlease NAMESPACE tensorlease:: FILE tensorlease-config.cmake
  DESTINATION ${package_dir})
write_basic_package_version_file(tensorlease-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/tensorlease-config-version.cmake DESTINATION ${package_dir})

if(SKBUILD)
  # A wheel has no symbolic links, so the library is one file, under the name that it is loaded by.
  set_target_properties(tensorlease PROPERTIES VERSION ${PROJECT_VERSION_MAJOR})
  install(TARGETS tensorlease LIBRARY DESTINATION tensorlease COMPONENT wheel NAMELINK_SKIP)
endif()

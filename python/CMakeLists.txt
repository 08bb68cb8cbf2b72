# SPDX-License-Identifier: Apache-2.0
# The module is built for the stable ABI if scikit-build-core names that component.
find_package(Python 3.11 QUIET COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
if(NOT Python_FOUND)
  message(FATAL_ERROR "The Python package needs Python 3.11 or later, with its headers. "
    "On Debian or Ubuntu:\n  sudo apt-get install python3-dev")
endif()
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_folder OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
find_package(nanobind CONFIG QUIET HINTS ${nanobind_folder})
if(NOT nanobind_FOUND)
  message(FATAL_ERROR "The Python package needs nanobind:\n"
    "  ${Python_EXECUTABLE} -m pip install nanobind")
endif()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cpp)
# With a domain of its own, the module shares none of nanobind's locks with other modules.
nanobind_add_module(_native STABLE_ABI FREE_THREADED NOMINSIZE NB_SUPPRESS_WARNINGS
  NB_DOMAIN tensorlease ${sources})
# The name of nanobind's own library depends on the ABI.
get_target_property(nanobind_library _native LINK_LIBRARIES)
list(FILTER nanobind_library INCLUDE REGEX ^nanobind)
tensorlease_compile_layer(_native objects.hpp)
# The module links the shared library, so it can use only the internal names that the library
# exports.
target_include_directories(_native PRIVATE ../core/internal ../ipc/internal ../cuda/internal)
target_include_directories(_native SYSTEM PRIVATE ../third_party)
target_link_libraries(_native PRIVATE
  tensorlease::tensorlease Boost::headers Threads::Threads ${CMAKE_DL_LIBS})
target_compile_definitions(_native PRIVATE "TENSORLEASE_VERSION=\"${PROJECT_VERSION}\"")
# GCC 12 sees overreads in Boost's small_vector that cannot happen.
target_compile_options(_native PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-stringop-overread>)
target_compile_options(${nanobind_library} PRIVATE -w)
set_target_properties(${nanobind_library} PROPERTIES UNITY_BUILD OFF)
# src/daemon_threads.cpp and src/contended_mutexes.cpp say why these functions are wrapped.
target_link_options(_native PRIVATE LINKER:--wrap=__gxx_personality_v0 LINKER:--wrap=PyMutex_Lock)

# The module's docstrings are those of its stub.
set(docstrings ${CMAKE_CURRENT_BINARY_DIR}/generated/docstrings.inc)
add_custom_command(OUTPUT ${docstrings} DEPENDS extract_docstrings.py tensorlease/_native.pyi
  COMMAND Python::Interpreter extract_docstrings.py tensorlease/_native.pyi ${docstrings}
  WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR} VERBATIM)
file(MAKE_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/generated)
add_custom_target(native_docstrings DEPENDS ${docstrings})
add_dependencies(_native native_docstrings)
target_include_directories(_native PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/generated)

# With this folder of the build tree on PYTHONPATH, the package imports without being installed.
set(package ${CMAKE_CURRENT_BINARY_DIR}/tensorlease)
set_target_properties(_native PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package}
  INSTALL_RPATH "$ORIGIN;${CMAKE_INSTALL_RPATH}")
file(MAKE_DIRECTORY ${package})
file(GLOB sources CONFIGURE_DEPENDS tensorlease/*)
list(FILTER sources EXCLUDE REGEX __pycache__$)
foreach(source IN LISTS sources)
  cmake_path(GET source FILENAME name)
  file(CREATE_LINK ${source} ${package}/${name} SYMBOLIC)
endforeach()
# Pytest finds the plugin there too, by the entry point that pyproject.toml gives a wheel.
file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/_tensorlease_pytest
  ${CMAKE_CURRENT_BINARY_DIR}/_tensorlease_pytest SYMBOLIC)
set(metadata ${CMAKE_CURRENT_BINARY_DIR}/tensorlease_build_tree.dist-info)
file(WRITE ${metadata}/METADATA
  "Metadata-Version: 2.1\nName: tensorlease-build-tree\nVersion: ${PROJECT_VERSION}\n")
file(WRITE ${metadata}/entry_points.txt "[pytest11]\ntensorlease = _tensorlease_pytest\n")

if(SKBUILD)
  install(TARGETS _native LIBRARY DESTINATION tensorlease COMPONENT wheel)
  if(TARGET tensorlease_cli)
    install(TARGETS tensorlease_cli RUNTIME DESTINATION ${SKBUILD_SCRIPTS_DIR} COMPONENT wheel)
  endif()
endif()

# Sanitized builds skip this test. Users do not install such a library, and every program that links
# it needs the sanitizer's flags.
if(CMAKE_CXX_FLAGS MATCHES "-fsanitize")
  return()
endif()

add_test(NAME Install.ExamplesBuildAndRunOutsideTheTree
  COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/install_test.sh ${PROJECT_BINARY_DIR} $<CONFIG>
    ${CMAKE_COMMAND} ${CMAKE_CXX_COMPILER})
set_tests_properties(Install.ExamplesBuildAndRunOutsideTheTree PROPERTIES
  LABELS "cpu;slow" TIMEOUT 300)

add_test(NAME Install.OneProtobufIsChosenAndMissingLibrariesAreNamed
  COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/dependencies_test.sh ${CMAKE_COMMAND} ${CMAKE_CXX_COMPILER})
set_tests_properties(Install.OneProtobufIsChosenAndMissingLibrariesAreNamed PROPERTIES
  LABELS "cpu;slow" TIMEOUT 300)

if(NOT TENSORLEASE_BUILD_EXAMPLES)
  return()
endif()

set(TENSORLEASE_FASHION_MNIST /usr/share/datasets/fashion-mnist CACHE PATH
  "The folder with the gzipped Fashion-MNIST files, for the tests")

tensorlease_add_test(examples_test
  SOURCES data.cpp program.cpp fashion_mnist_test.cpp producer_consumer_test.cpp
  LIBRARIES fashion_mnist_feed)
target_compile_definitions(examples_test PRIVATE
  "PROGRAMS_FOLDER=\"$<TARGET_FILE_DIR:producer>\""
  "RUN_SCRIPT=\"${PROJECT_SOURCE_DIR}/examples/fashion_mnist/run\""
  "FASHION_MNIST_FOLDER=\"${TENSORLEASE_FASHION_MNIST}\"")
add_dependencies(examples_test producer consumer fashion_mnist_loader fashion_mnist_trainer)
# This file is optimised because it compares 55 million pixels.
set_source_files_properties(data.cpp PROPERTIES COMPILE_OPTIONS -O1)

# The snippet is a separate program, so that it gets nothing from other headers of the project.
add_executable(snippet_test snippet_test.cpp)
target_link_libraries(snippet_test PRIVATE tensorlease::tensorlease)
add_test(NAME Snippet.RunsAsWritten COMMAND snippet_test)
set_tests_properties(Snippet.RunsAsWritten PROPERTIES LABELS cpu TIMEOUT 60)

# This project stands for a user's. It names no C++ standard and no other package, because the
# installed target must supply them.
cmake_minimum_required(VERSION 3.22)
project(outside LANGUAGES CXX)

find_package(tensorlease REQUIRED)

foreach(program producer consumer)
  add_executable(${program} ${program}.cpp)
  target_link_libraries(${program} PRIVATE tensorlease::tensorlease)
endforeach()

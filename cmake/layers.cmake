# tensorlease_compile_layer(TARGET HEADER)
#
# Lets a target, and nothing that links it, include the src/ of the current folder. HEADER has what
# most of the target's files include, and is precompiled.
function(tensorlease_compile_layer target header)
  target_include_directories(${target} PRIVATE src)
  # Each file is compiled alone, so its private names need not be unique in the target. The lint
  # preset does without the precompiled headers, which would hide a missing include.
  set_target_properties(${target} PROPERTIES UNITY_BUILD OFF)
  target_precompile_headers(${target} PRIVATE <algorithm> <functional> <map> <mutex> <${header}>)
endfunction()

# tensorlease_add_layer(NAME HEADER source...)
#
# Makes the object library tensorlease_NAME. Whatever links it can include the include/ and the
# internal/ of the current folder.
function(tensorlease_add_layer name header)
  add_library(tensorlease_${name} OBJECT ${ARGN})
  tensorlease_compile_layer(tensorlease_${name} ${header})
  target_include_directories(tensorlease_${name} PUBLIC include internal)
  target_compile_options(tensorlease_${name} PRIVATE -fno-semantic-interposition)
endfunction()

# tensorlease_add_layer(NAME source...)
#
# Makes the object library tensorlease_NAME from a layer's folder. Whatever links the layer can
# include its include/ and internal/. Only the layer itself can include its src/.
function(tensorlease_add_layer name)
  add_library(tensorlease_${name} OBJECT ${ARGN})
  target_include_directories(tensorlease_${name} PUBLIC include internal PRIVATE src)
  target_compile_options(tensorlease_${name} PRIVATE -fno-semantic-interposition)
endfunction()

# The Python binding builds this library and never loads it. It takes longer than all the rest.
set(LLAMA_BUILD_COMMON OFF)

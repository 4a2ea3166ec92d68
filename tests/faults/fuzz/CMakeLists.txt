add_library(api_fuzzer_inputs OBJECT api_fuzzer.cpp descriptions.cpp)
target_link_libraries(api_fuzzer_inputs PUBLIC muon_internal)
target_compile_options(api_fuzzer_inputs PRIVATE -O0)
set_target_properties(api_fuzzer_inputs PROPERTIES UNITY_BUILD ON)

add_executable(api_fuzzer_seeded seeded_main.cpp)
target_link_libraries(api_fuzzer_seeded PRIVATE api_fuzzer_inputs muon)
add_test(NAME faults_fuzz COMMAND api_fuzzer_seeded $<IF:$<BOOL:${MUON_SANITIZE}>,200,1000>)
set_tests_properties(faults_fuzz PROPERTIES TIMEOUT 600 LABELS native)

# `./dev fuzz` instruments the whole build for libFuzzer.
if(CMAKE_CXX_FLAGS MATCHES fuzzer-no-link)
  add_executable(api_fuzzer)
  target_link_libraries(api_fuzzer PRIVATE api_fuzzer_inputs muon_static)
  target_link_options(api_fuzzer PRIVATE -fsanitize=fuzzer)
endif()

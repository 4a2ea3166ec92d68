# One suite for every device. A program links `muon_conformance` and defines target().
if(GTest_FOUND)
  add_library(muon_conformance OBJECT accuracy_test.cpp collectives_test.cpp guards_test.cpp
              layouts_test.cpp polar_switch_test.cpp rounding_test.cpp rules_test.cpp state_test.cpp
              variants_test.cpp warnings_test.cpp workspace_test.cpp)
  target_link_libraries(muon_conformance PUBLIC muon_test_support GTest::gtest)
  target_compile_options(muon_conformance PRIVATE -O0)
  # One translation unit parses GoogleTest once, which is most of each file's cost.
  set_target_properties(muon_conformance PROPERTIES UNITY_BUILD ON)
endif()
muon_add_gtest(conformance SOURCES cpu.cpp LIBRARIES muon_conformance muon)
if(GTest_FOUND)
  set_tests_properties(conformance PROPERTIES COST 100)  # The longest native suite starts first.
endif()

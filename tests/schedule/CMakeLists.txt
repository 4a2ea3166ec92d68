# The race checker, as a library for any suite, and the tests of schedules. They reach behind the
# handles, so they link the static library.
add_library(muon_race_checker STATIC footprint.cpp matching.cpp race_checker.cpp timeline.cpp)
target_link_libraries(muon_race_checker PUBLIC muon_test_support muon_static)
target_compile_options(muon_race_checker PRIVATE -O0)
set_target_properties(muon_race_checker PROPERTIES UNITY_BUILD ON)

muon_add_gtest(schedule SOURCES schedule_test.cpp shuffled_device.cpp LIBRARIES muon_race_checker)
if(TARGET schedule_test)
  set_target_properties(schedule_test PROPERTIES UNITY_BUILD ON)
endif()

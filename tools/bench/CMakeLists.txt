add_executable(muon-bench buffer.cpp main.cpp measure.cpp options.cpp report.cpp workload.cpp)
target_link_libraries(muon-bench PRIVATE meshmuon::muon Threads::Threads ${CMAKE_DL_LIBS})

file(RELATIVE_PATH to_libraries "${CMAKE_INSTALL_FULL_BINDIR}" "${CMAKE_INSTALL_FULL_LIBDIR}")
set_target_properties(muon-bench PROPERTIES INSTALL_RPATH "$ORIGIN/${to_libraries}")
install(TARGETS muon-bench COMPONENT sdk)

muon_add_part(runtime agree.cpp collectives.cpp executor.cpp flight.cpp optimizer.cpp
              orthogonalizer.cpp plugin.cpp request.cpp step.cpp stepper.cpp trace.cpp verdict.cpp)

muon_add_part(schedule batch_schedule.cpp collective_schedule.cpp formats.cpp newton_schulz.cpp
              owner_work.cpp resident_work.cpp router.cpp schedule.cpp share.cpp stage.cpp
              step_schedule.cpp subgroups.cpp)

muon_add_part(base error.cpp log.cpp text.cpp)

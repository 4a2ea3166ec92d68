muon_add_subdirectories(.)

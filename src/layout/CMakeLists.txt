muon_add_part(layout box.cpp fold.cpp grid.cpp placement.cpp view.cpp)

muon_add_part(plan buckets.cpp crew.cpp description.cpp glob.cpp iteration.cpp owners.cpp
              plan.cpp report.cpp resolve.cpp shares.cpp sites.cpp)

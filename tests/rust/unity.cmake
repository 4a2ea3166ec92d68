# Included by new_crate.sh's bundled build, in which each part is compiled as one file. These cannot
# be: the kernels' files each choose an instruction set, and the schedule's share private names.
set(CMAKE_UNITY_BUILD ${MUON_UNITY})
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
cmake_language(DEFER CALL set_target_properties muon_cpu_kernels muon_schedule
               PROPERTIES UNITY_BUILD OFF)

spillway_folder(optim)
target_link_libraries(spillway_optim PUBLIC spillway_placement)
set_source_files_properties(update.cpp PROPERTIES COMPILE_OPTIONS "$<$<NOT:$<BOOL:${SPILLWAY_SANITIZE}>>:-O3>;-fno-trapping-math")

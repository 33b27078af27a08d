spillway_folder(placement)
target_link_libraries(spillway_placement PUBLIC spillway_chunks PRIVATE nlohmann_json::nlohmann_json)
include(trace/page/embed.cmake)
spillway_embed_trace_page(spillway_placement)

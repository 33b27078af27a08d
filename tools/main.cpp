#include <vector>

#include "tools/cli/commands.h"

int main(int argc, char** argv) { return spillway::run_program(std::vector<std::string>(argv + 1, argv + argc)); }

// Starting a thread inside someone else's process.
#pragma once

#include <functional>
#include <thread>

namespace muon::cpu {

// The thread takes no asynchronous signal, and has the default floating-point mode whatever its
// creator's is. `name` is a literal of at most 15 characters.
std::thread start_thread(const char* name, std::function<void()> body);

// Round to nearest, with denormals and without traps.
void reset_float_mode();

}  // namespace muon::cpu

// Runs a block's threads as coroutines, in the order that is hardest on a missing barrier: one warp goes all the way
// to its next barrier before another starts, and one lane all the way to its next shuffle.
#include <sanitizer/common_interface_defs.h>
#include <ucontext.h>

#include <cstdint>
#include <stdexcept>
#include <vector>

#include "cuda_runtime.h"

dim3 threadIdx(0), blockIdx(0), blockDim(0);

namespace emulation {

bool backwards = false;

namespace {

constexpr unsigned kWarp = 32;
constexpr unsigned kMaxThreads = 1024;

enum class State { running, at_shuffle, at_barrier, finished };

struct Context {
  ucontext_t registers;
  const void* stack;
  size_t stack_size;
};

struct Thread {
  Context context;
  std::vector<char> stack;
  State state;
  unsigned mask;
  unsigned partner;
  float sent;
  float received;
};

Context scheduler;
Thread threads[kMaxThreads];
const std::function<void()>* kernel;

// Not swapcontext: AddressSanitizer's wrapper for it forgets the guards around every array on the stack.
void hand_over(Context& from, Context& to) {
  volatile bool resumed = false;
  getcontext(&from.registers);
  if (!resumed) {
    resumed = true;
    __sanitizer_start_switch_fiber(nullptr, to.stack, to.stack_size);
    setcontext(&to.registers);
  }
  __sanitizer_finish_switch_fiber(nullptr, nullptr, nullptr);
}

void wait(State state) {
  Thread& thread = threads[threadIdx.x];
  thread.state = state;
  hand_over(thread.context, scheduler);
}

// A coroutine serves the same thread of every block.
void thread_main() {
  __sanitizer_finish_switch_fiber(nullptr, &scheduler.stack, &scheduler.stack_size);
  for (;;) {
    (*kernel)();
    wait(State::finished);
  }
}

void resume(unsigned index) {
  Thread& thread = threads[index];
  if (thread.stack.empty()) {
    thread.stack.resize(1 << 16);
    Context& context = thread.context;
    getcontext(&context.registers);
    context.stack = context.registers.uc_stack.ss_sp = thread.stack.data();
    context.stack_size = context.registers.uc_stack.ss_size = thread.stack.size();
    makecontext(&context.registers, thread_main, 0);
  }
  threadIdx.x = index;
  thread.state = State::running;
  hand_over(scheduler, thread.context);
}

unsigned in_turn(unsigned turn, unsigned count) { return backwards ? count - 1 - turn : turn; }

// Returns at a barrier or at the end.
State run_warp(unsigned warp) {
  Thread* lanes = threads + warp * kWarp;
  for (;;) {
    for (unsigned turn = 0; turn < kWarp; ++turn) resume(warp * kWarp + in_turn(turn, kWarp));
    for (unsigned lane = 0; lane < kWarp; ++lane) {
      if (lanes[lane].state != lanes[0].state) throw std::runtime_error("deadlock: a warp's lanes have diverged");
    }
    if (lanes[0].state != State::at_shuffle) return lanes[0].state;
    for (unsigned lane = 0; lane < kWarp; ++lane) {
      if (lanes[lane].mask != 0xffffffffu) throw std::runtime_error("a shuffle's mask leaves out a lane");
      lanes[lane].received = lanes[lanes[lane].partner].sent;
    }
  }
}

void run_block() {
  const unsigned warps = blockDim.x / kWarp;
  for (unsigned finished = 0; finished < warps;) {
    for (unsigned turn = 0; turn < warps; ++turn) finished += run_warp(in_turn(turn, warps)) == State::finished;
    if (finished % warps != 0) throw std::runtime_error("deadlock: only some warps reach a barrier");
  }
}

}  // namespace

cudaError_t run_grid(dim3 grid, dim3 block, const std::function<void()>& body) {
  // A GPU allows part of a warp, but not with the full masks that these kernels use.
  const bool fits = block.x > 0 && block.x <= kMaxThreads && block.x % kWarp == 0;
  if (!fits || grid.x == 0 || grid.x > INT32_MAX) return cudaErrorInvalidConfiguration;
  kernel = &body;
  blockDim = block;
  for (unsigned turn = 0; turn < grid.x; ++turn) {
    blockIdx.x = in_turn(turn, grid.x);
    run_block();
  }
  return cudaSuccess;
}

}  // namespace emulation

void __syncthreads() { emulation::wait(emulation::State::at_barrier); }

float __shfl_xor_sync(unsigned mask, float value, int distance) {
  emulation::Thread& thread = emulation::threads[threadIdx.x];
  thread.mask = mask;
  thread.partner = (threadIdx.x ^ distance) % emulation::kWarp;
  thread.sent = value;
  emulation::wait(emulation::State::at_shuffle);
  return thread.received;
}

// What `#pragma omp` does in a build by clang.
//
// A compiler turns each pragma into calls to an OpenMP library. gcc calls the one that PyTorch has loaded. clang calls
// LLVM's, which may be missing, as on a Mac, and a second library in one process either aborts it or starts a second
// pool of threads on the same cores. So we answer clang's calls here. The threads are still PyTorch's: every OpenMP
// library understands gcc's calls, and we need only five.
//
// This covers `parallel`, `barrier`, `num_threads`, and `for` over a `long`. Anything else fails to load.
#if defined __clang__ && defined _OPENMP
#include <dlfcn.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>

static struct {
    void (*parallel)(void (*work)(void *), void *argument, unsigned threads, unsigned flags);
    void (*barrier)(void);
    int (*index)(void), (*size)(void), (*most)(void);
} pool;

// Take the threads of the OpenMP library that the one at `path` uses. Call it first. Returns 0 if there is none.
int share_threads(const char *path) {
    void *library = dlopen(path, RTLD_LAZY);
    return library && (pool.parallel = dlsym(library, "GOMP_parallel")) &&
           (pool.barrier = dlsym(library, "GOMP_barrier")) && (pool.index = dlsym(library, "omp_get_thread_num")) &&
           (pool.size = dlsym(library, "omp_get_num_threads")) && (pool.most = dlsym(library, "omp_get_max_threads"));
}

#pragma GCC visibility push(hidden)                 // nobody else's calls must end up here
#pragma GCC diagnostic ignored "-Wunused-parameter" // clang passes more than we need

enum {
    MOST_VARIABLES = 32,
    STATIC_IN_CHUNKS = 33, // clang's numbers for two schedules
    GUIDED = 36,
};

// clang makes a function of a parallel block, with a word for each variable that it uses. It ignores any further ones.
#define EIGHT(at) (at)[0], (at)[1], (at)[2], (at)[3], (at)[4], (at)[5], (at)[6], (at)[7]
#define EIGHT_WORDS void *, void *, void *, void *, void *, void *, void *, void *
typedef void block(int32_t *, int32_t *, EIGHT_WORDS, EIGHT_WORDS, EIGHT_WORDS, EIGHT_WORDS);

// The threads in one parallel block. `taken` counts the turns handed out so far, through all its dynamic loops.
struct team {
    block *run;
    void *variables[MOST_VARIABLES];
    _Alignas(128) _Atomic int64_t taken; // in a cache line of its own
};

// What one thread knows. Its dynamic loop runs while the team's count goes from `start` to `end`.
static _Thread_local struct {
    struct team *team;
    int64_t start, end, first_turn, chunk;
    int is_guided, wanted_threads;
} own;

// How many threads a parallel block gets, unless it asks.
int omp_get_max_threads(void) {
    return pool.most();
}

// clang only passes this number back to us.
int32_t __kmpc_global_thread_num(void *place) {
    return 0;
}

// `num_threads`, for the next parallel block.
void __kmpc_push_num_threads(void *place, int32_t thread, int32_t count) {
    own.wanted_threads = count;
}

// One thread's part in a parallel block.
static void join(void *argument) {
    struct team *team = own.team = argument;
    int32_t index = pool.index();
    void **words = team->variables;
    own.end = 0;
    team->run(&index, &index, EIGHT(words), EIGHT(words + 8), EIGHT(words + 16), EIGHT(words + 24));
}

// `parallel`: have every thread `run` the block, with its `count` variables.
void __kmpc_fork_call(void *place, int32_t count, block *run, ...) {
    if (count > MOST_VARIABLES) {
        abort();
    }
    struct team team = {.run = run};
    va_list variables;
    va_start(variables, run);
    for (int each = 0; each < count; each++) {
        team.variables[each] = va_arg(variables, void *);
    }
    va_end(variables);
    int threads = own.wanted_threads;
    own.wanted_threads = 0;
    pool.parallel(join, &team, threads, 0);
}

// `barrier`, and the end of a loop without `nowait`.
void __kmpc_barrier(void *place, int32_t thread) {
    pool.barrier();
}

// A static loop: narrow the turns from `first` to `last` down to this thread's first chunk. Its next is `stride` on.
void __kmpc_for_static_init_8(void *place, int32_t thread, int32_t schedule, int32_t *is_last, int64_t *first,
                              int64_t *last, int64_t *stride, int64_t step, int64_t chunk) {
    int64_t turns = *last - *first + 1, index = pool.index(), size = pool.size();
    if ((schedule & 0xff) == STATIC_IN_CHUNKS) {
        *first += index * chunk;
        *last = *first + chunk - 1;
        *stride = size * chunk;
    } else { // rounded up, so that `last` is never negative
        *last = *first + (turns * (index + 1) + size - 1) / size - 1;
        *first += (turns * index + size - 1) / size;
        *stride = turns;
    }
}

// The start of a dynamic or guided loop over the turns from `first` to `last`.
void __kmpc_dispatch_init_8(void *place, int32_t thread, int32_t schedule, int64_t first, int64_t last, int64_t step,
                            int64_t chunk) {
    own.start = own.end;
    own.end += last - first + 1;
    own.first_turn = first;
    own.chunk = chunk;
    own.is_guided = (schedule & 0xff) == GUIDED;
}

// Take the next few turns, or return 0 if none are left. A guided loop takes many at first, and fewer towards the end.
int __kmpc_dispatch_next_8(void *place, int32_t thread, int32_t *is_last, int64_t *first, int64_t *last,
                           int64_t *stride) {
    for (int64_t taken = own.team->taken; taken < own.end;) {
        int64_t left = own.end - taken, share = own.is_guided ? left / pool.size() : 0;
        int64_t turns = share > own.chunk ? share : own.chunk < left ? own.chunk : left;
        if (atomic_compare_exchange_weak(&own.team->taken, &taken, taken + turns)) {
            *first = own.first_turn + taken - own.start;
            *last = *first + turns - 1;
            return 1;
        }
    }
    return 0;
}

// The same three for loops whose turns clang counts without a sign.
void __kmpc_for_static_init_8u(void *place, int32_t thread, int32_t schedule, int32_t *is_last, int64_t *first,
                               int64_t *last, int64_t *stride, int64_t step, int64_t chunk) {
    __kmpc_for_static_init_8(place, thread, schedule, is_last, first, last, stride, step, chunk);
}

void __kmpc_dispatch_init_8u(void *place, int32_t thread, int32_t schedule, int64_t first, int64_t last, int64_t step,
                             int64_t chunk) {
    __kmpc_dispatch_init_8(place, thread, schedule, first, last, step, chunk);
}

int __kmpc_dispatch_next_8u(void *place, int32_t thread, int32_t *is_last, int64_t *first, int64_t *last,
                            int64_t *stride) {
    return __kmpc_dispatch_next_8(place, thread, is_last, first, last, stride);
}

// The end of a static loop, which leaves nothing to tidy.
void __kmpc_for_static_fini(void *place, int32_t thread) {
}

// The same for a dynamic one, in newer versions of clang.
void __kmpc_dispatch_deinit(void *place, int32_t thread) {
}
#endif

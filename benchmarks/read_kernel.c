/* The yardstick for the probe's bandwidth: pinned threads reading their own pages with the widest vectors.
 *
 * Usage: read_kernel MIB CPU...     Prints "STREAMS GB/s" for each variant.
 * Each thread reads its slice as 1, 2, 4 or 8 interleaved streams, since CPUs differ in what their
 * prefetchers like. The caller takes the best.
 */
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

enum { VARIANTS = 4, REPEATS = 3, PASSES = 8, MAX_THREADS = 1024 };

#if defined(__AVX512F__)
#define VECTOR_BYTES 64
#elif defined(__AVX__)
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
#endif
typedef uint64_t vector __attribute__((vector_size(VECTOR_BYTES)));

static size_t slice_bytes;
static int threads, cpus[MAX_THREADS];
static pthread_barrier_t gate;
static double best_gbs[VARIANTS];
static volatile uint64_t sink;

static double now_s(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static inline __attribute__((always_inline)) void read_slice(const vector *data, const size_t streams) {
    const size_t length = slice_bytes / sizeof(vector) / streams;
    vector a = {0}, b = {0}, c = {0}, d = {0};
    for (size_t i = 0; i < length; i += 4) {
        for (size_t stream = 0; stream < streams; stream++) {
            const vector *at = data + stream * length + i;
            a ^= at[0], b ^= at[1], c ^= at[2], d ^= at[3];
        }
    }
    a ^= b ^ c ^ d;
    for (size_t lane = 0; lane < VECTOR_BYTES / 8; lane++) sink ^= a[lane];
    __asm__ volatile("" ::: "memory"); /* or the compiler may fold the passes into one */
}

static void *work(void *argument) {
    const intptr_t index = (intptr_t)argument;
    cpu_set_t set;
    CPU_ZERO(&set);
    CPU_SET(cpus[index], &set);
    vector *data = aligned_alloc(2 << 20, slice_bytes);
    if (!data || sched_setaffinity(0, sizeof set, &set)) {
        perror("read_kernel");
        exit(1);
    }
    madvise(data, slice_bytes, MADV_HUGEPAGE);
    memset(data, 1, slice_bytes);

    for (int trial = 0; trial < REPEATS * VARIANTS; trial++) {
        const int variant = trial % VARIANTS;
        pthread_barrier_wait(&gate);
        const double start = now_s();
        for (int pass = 0; pass < PASSES; pass++) {
            if (variant == 0) read_slice(data, 1);
            else if (variant == 1) read_slice(data, 2);
            else if (variant == 2) read_slice(data, 4);
            else read_slice(data, 8);
        }
        pthread_barrier_wait(&gate);
        const double gbs = (double)slice_bytes * threads * PASSES / (now_s() - start) / 1e9;
        if (index == 0 && gbs > best_gbs[variant]) best_gbs[variant] = gbs;
    }
    return NULL;
}

int main(int argc, char **argv) {
    threads = argc - 2;
    if (threads < 1 || threads > MAX_THREADS) {
        fprintf(stderr, "usage: read_kernel MIB CPU...\n");
        return 2;
    }
    slice_bytes = (size_t)(atol(argv[1]) / threads / 2) * (2 << 20);
    pthread_t ids[MAX_THREADS];
    pthread_barrier_init(&gate, NULL, threads);
    for (intptr_t i = 0; i < threads; i++) {
        cpus[i] = atoi(argv[i + 2]);
        pthread_create(&ids[i], NULL, work, (void *)i);
    }
    for (int i = 0; i < threads; i++) pthread_join(ids[i], NULL);
    for (int variant = 0; variant < VARIANTS; variant++) printf("%d %.2f\n", 1 << variant, best_gbs[variant]);
    return 0;
}

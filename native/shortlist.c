/* The scan: the best rows by their 4-bit codes alone. The result does not depend on the threads. */
#include "internal.h"

#define BINS 256
#define SAMPLED 16          /* the guess at the floor reads one block in so many */
#define FOR_A_THREAD 400000 /* rows that repay starting a thread */

/* Move the keys from `least` up to the front, and count them. */
static size_t partition(uint64_t *keys, size_t count, uint64_t least) {
    size_t larger = 0;
    for (size_t i = 0; i < count; i++) { /* No branch: each comparison is a coin toss. */
        uint64_t key = keys[i];
        keys[i] = keys[larger];
        keys[larger] = key;
        larger += key >= least;
    }
    return larger;
}

void cd_select(uint64_t *keys, size_t count, size_t keep) {
    uint64_t random = 0x9E3779B97F4A7C15ull;
    for (size_t low = 0, high = count; high - low > 1;) {
        random = random * 6364136223846793005ull + 1442695040888963407ull;
        size_t chosen = low + (size_t)((random >> 32) * (high - low) >> 32);
        uint64_t pivot = keys[chosen];
        keys[chosen] = keys[high - 1];
        size_t larger = low + partition(keys + low, high - 1 - low, pivot);
        keys[high - 1] = keys[larger];
        keys[larger] = pivot;
        if (larger == keep - 1) return;
        if (larger < keep) low = larger + 1;
        else high = larger;
    }
}

/* Scores are small numbers that crowd above the floor. Counting them finds the new floor, and
 * leaves only the keys that tie with it to be compared. */
static void trim(cd_candidates *candidates, size_t keep) {
    if (candidates->count < keep) return;
    uint64_t *keys = candidates->keys;
    uint32_t counts[BINS] = {0};
    unsigned shift = candidates->floor ? 0 : 4, bin = BINS;
    for (size_t i = 0; i < candidates->count; i++) {
        unsigned above = ((unsigned)(keys[i] >> 48) - candidates->floor) >> shift;
        counts[above < BINS ? above : BINS - 1]++;
    }
    size_t reached = 0;
    while (reached < keep) reached += counts[--bin];
    uint64_t edge = (uint64_t)(candidates->floor + (bin << shift)) << 48;
    size_t count = partition(keys, candidates->count, edge);
    size_t sure = bin == BINS - 1 ? 0 : partition(keys, count, edge + (1ull << (48 + shift)));
    cd_select(keys + sure, count - sure, keep - sure);
    candidates->count = keep;
    candidates->floor = (uint16_t)(keys[keep - 1] >> 48);
}

typedef struct {
    const cd_plan *plan;
    const cd_range *ranges;
    size_t range_count;
    const uint8_t *lut;
    cd_candidates found[CD_MOST_THREADS];
} scanning;

/* Scan `blocks` blocks of a range, and drop the rows that are dead or lie outside the range. */
static void scan_run(const scanning *job, const cd_range *range, size_t block, size_t blocks,
                     size_t keep, cd_candidates *found) {
    const cd_part *part = &job->plan->parts[range->part];
    size_t bytes = cd_scan_bytes(job->plan->codebook), kept = found->count;
    uint64_t place = (uint64_t)range->part << 32 | block * CD_BLOCK;
    job->plan->kernel->scan(part->blocks + block * bytes * CD_BLOCK, blocks, bytes, job->lut, place,
                            found);
    if (part->dead || block * CD_BLOCK < range->start ||
        (block + blocks) * CD_BLOCK > range->stop) {
        for (size_t i = kept; i < found->count; i++) {
            uint32_t position = ~(uint32_t)found->keys[i];
            bool inside = position >= range->start && position < range->stop;
            if (inside && !(part->dead && cd_bit(part->dead, cd_row_at(part, position))))
                found->keys[kept++] = found->keys[i];
        }
        found->count = kept;
    }
    if (found->count >= 3 * keep) trim(found, keep);
}

static size_t end_block(const cd_range *range) {
    return ((size_t)range->stop + CD_BLOCK - 1) / CD_BLOCK;
}

/* Each thread takes an equal stretch of every range, or every so many of the ranges if they are
 * short. */
static cd_status scan_share(void *context, int thread, int threads) {
    scanning *job = context;
    cd_candidates found = job->found[thread]; /* A copy, so that threads share no cache line. */
    for (size_t r = 0; r < job->range_count; r++) {
        size_t first = job->ranges[r].start / CD_BLOCK, length = end_block(&job->ranges[r]) - first;
        size_t block = first, end = first + length;
        if (length >= 32 * CD_RUN) {
            block = first + (size_t)((uint64_t)length * thread / threads);
            end = first + (size_t)((uint64_t)length * (thread + 1) / threads);
        } else if (r % threads != (size_t)thread) continue;
        for (; block < end; block += CD_RUN)
            scan_run(job, &job->ranges[r], block, end - block < CD_RUN ? end - block : CD_RUN,
                     job->plan->shortlist, &found);
    }
    job->found[thread] = found;
    return CD_OK;
}

/* A floor that somewhat more than a shortlist of rows should reach, from a sample of the blocks.
 * It saves keeping the thousands of rows that a rising floor lets through. */
static uint16_t guess_floor(scanning *job, uint64_t rows) {
    size_t sampled = SAMPLED * (rows > 500000 ? 4 : 1), piece = rows > 50000 ? 4 : 2;
    double expected = (double)job->plan->shortlist / sampled;
    size_t keep = (size_t)(expected + 3 * sqrt(expected)) + 2, skip = 0;
    if (rows < 8 * (uint64_t)job->plan->shortlist || keep > job->plan->shortlist) return 0;
    cd_candidates found = {job->found[0].keys, 0, 0};
    for (size_t r = 0; r < job->range_count; r++) {
        size_t block = job->ranges[r].start / CD_BLOCK + skip, end = end_block(&job->ranges[r]);
        for (; block < end; block += sampled * piece)
            scan_run(job, &job->ranges[r], block, end - block < piece ? end - block : piece, keep,
                     &found);
        skip = block - end;
    }
    trim(&found, keep);
    return found.floor;
}

cd_status cd_shortlist(const cd_plan *plan, const cd_range *ranges, size_t range_count,
                       const uint8_t *lut, int threads, cd_candidates *best) {
    scanning job;
    job.plan = plan, job.ranges = ranges, job.range_count = range_count, job.lut = lut;
    uint64_t rows = 0, room = 3 * (uint64_t)plan->shortlist + CD_RUN * CD_BLOCK;
    for (size_t r = 0; r < range_count; r++) rows += ranges[r].stop - ranges[r].start;
    if (rows / FOR_A_THREAD < (uint64_t)threads)
        threads = rows < FOR_A_THREAD ? 1 : (int)(rows / FOR_A_THREAD);
    if (!(best->keys = cd_allocate(room * threads, sizeof(uint64_t)))) return CD_MEMORY;

    job.found[0].keys = best->keys;
    for (uint16_t floor = guess_floor(&job, rows);; floor = 0) {
        for (int t = 0; t < threads; t++)
            job.found[t] = (cd_candidates){best->keys + t * room, 0, floor};
        cd_parallel(threads, scan_share, &job);
        best->count = job.found[0].count, best->floor = floor;
        for (int t = 1; t < threads; t++) {
            memmove(best->keys + best->count, job.found[t].keys,
                    job.found[t].count * sizeof(uint64_t));
            best->count += job.found[t].count;
        }
        if (floor == 0 || best->count >= plan->shortlist)
            break; /* Otherwise the guess was too high. */
    }
    trim(best, plan->shortlist);
    return CD_OK;
}

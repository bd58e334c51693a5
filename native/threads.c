/* A parallel loop. Starting a thread takes tens of microseconds, so callers use it on long work. */
#include "internal.h"

#ifndef _WIN32
#include <pthread.h>
#endif

typedef struct {
    cd_status (*work)(void *, int, int);
    void *context;
    int i, count;
    cd_status status;
} job;

static void *run(void *argument) {
    job *own = argument;
    own->status = own->work(own->context, own->i, own->count);
    return NULL;
}

cd_status cd_parallel(int count, cd_status (*work)(void *context, int i, int count),
                      void *context) {
    job jobs[CD_MOST_THREADS];
    int started = 1;
    for (int i = 0; i < count; i++) jobs[i] = (job){work, context, i, count, CD_OK};
#ifndef _WIN32
    pthread_t threads[CD_MOST_THREADS];
    while (started < count && pthread_create(&threads[started], NULL, run, &jobs[started]) == 0)
        started++;
#endif
    for (int i = 0; i < count; i++)
        if (i == 0 || i >= started) run(&jobs[i]);
#ifndef _WIN32
    for (int i = 1; i < started; i++) pthread_join(threads[i], NULL);
#endif
    for (int i = 0; i < count; i++) CD_TRY(jobs[i].status);
    return CD_OK;
}

/* The cause of a thread's last failure, in words. */
#include "app.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>

#define LONGEST 1024

static __thread char cause[LONGEST];

const char *cd_error(void) { return cause; }

cd_status cd_fail(cd_status status, const char *format, ...) {
    char written[LONGEST]; /* An argument may be the last cause itself. */
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(written, sizeof written, format, arguments);
    va_end(arguments);
    strcpy(cause, written);
    return status;
}

cd_status cd_about(cd_status status, const char *subject) {
    if (status == CD_OK) return CD_OK;
    const char *reason = status == CD_IO ? strerror(errno) : cd_message(status);
    return cd_fail(status, "%s: %s", subject, reason);
}

cd_status cd_runtime_failed(const char *reason) {
    return cd_fail(CD_RUNTIME, "%s", reason ? reason : cd_message(CD_RUNTIME));
}

/* The thread's last error message, in each language's names. */
#ifndef COVEY_CORE_ERROR_H
#define COVEY_CORE_ERROR_H

#include "covey.h"

enum { COVEY_LANGUAGES = COVEY_LANGUAGE_PYTHON + 1 };

/* Part of a message. It is empty where a language has nothing to say. */
typedef struct covey_phrase {
  char text[96];
} covey_phrase;

/* "problem 3: ". C takes a problem that is COVEY_NOT_IN_A_LIST for number 0. */
covey_phrase covey_problem_prefix(covey_language language, int64_t index);

#define COVEY_FORMATS(at) __attribute__((cold, format(printf, (at), (at) + 1)))

COVEY_FORMATS(1) void covey_set_error(const char *format, ...);
COVEY_FORMATS(2) void covey_set_error_in(covey_language language, const char *format, ...);
COVEY_FORMATS(2) void covey_set_problem_error(int64_t index, const char *format, ...);
COVEY_FORMATS(1) void covey_set_option_error(const char *format, ...);

/* These set the message and yield `status`. Macros, so that analysers see which status comes back.
 */

/* For a message that is the same in every language. */
#define COVEY_FAIL(status, ...) (covey_set_error(__VA_ARGS__), (status))

/* The same after a problem's prefix. */
#define COVEY_FAIL_PROBLEM(index, status, ...)                                                     \
  (covey_set_problem_error(index, __VA_ARGS__), (status))

/* The same for a message that begins with an option's name, before which C has "options.". */
#define COVEY_FAIL_OPTION(status, ...) (covey_set_option_error(__VA_ARGS__), (status))

/* For a message that names operands. Its arguments are evaluated for each `language`. */
/* NOLINTBEGIN(bugprone-macro-parentheses) */
#define COVEY_FAIL_IN(language, status, ...)                                                       \
  __extension__({                                                                                  \
    for (covey_language language = COVEY_LANGUAGE_C; (int)language < COVEY_LANGUAGES; ++language)  \
      covey_set_error_in(language, __VA_ARGS__);                                                   \
    (status);                                                                                      \
  })
/* NOLINTEND(bugprone-macro-parentheses) */

/* Returns from the calling function if `call` fails. */
#define COVEY_TRY(call)                                                                            \
  do {                                                                                             \
    const covey_status try_status = (call);                                                        \
    if (try_status != COVEY_OK) return try_status;                                                 \
  } while (0)

#endif

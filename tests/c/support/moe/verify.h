/* Runs an experts_call and judges what it wrote. */
#ifndef TESTS_EXPERTS_VERIFY_H
#define TESTS_EXPERTS_VERIFY_H

#include "support/moe/call.h"
#include "support/series.h"

/* Judges the arena's `after`, and spoils it. False, with each wrong output's first wrong element in
 * `verdict`, unless all are right and no other byte has changed. */
bool experts_verify(const experts_call *call, char verdict[VERDICT_BYTES]);

/* Uploads a filled call and runs it twice. Besides being right, the runs must agree to the bit, and
 * report a bad choice and nothing else. */
bool experts_try(const experts_call *call, char verdict[VERDICT_BYTES]);

/* One line with all that decides the library's path. */
void experts_describe(const experts_call *call, char text[DESCRIPTION_BYTES]);

#endif

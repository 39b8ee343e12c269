/* The state that the files of the health layer share. Unless a comment says otherwise, a field is
 * the health thread's alone, and so are the functions that take it. */
#ifndef MU_HEALTH_STATE_H
#define MU_HEALTH_STATE_H

#include "health/agreement.h"
#include "health/health.h"
#include "health/inquiry.h"
#include "health/inspect.h"
#include "health/links.h"
#include "health/mailbox.h"
#include "health/members.h"
#include "health/watchdog.h"

struct mu_health {
    mu_ledger *ledger;
    mu_thread thread;
    mu_thread dumper;
    int failure_fd;
    _Atomic bool met;
    _Atomic bool stopping;
    _Atomic uint32_t dumped;
    mu_links links;
    mu_members members;
    mu_mailbox mailbox;
    mu_inquiry inquiry;
    mu_watchdog watchdog;
    mu_agreement agreement;
    mu_inspection inspection;
};

#endif

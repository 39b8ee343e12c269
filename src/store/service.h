/* What the server does with requests. It knows nothing of sockets. */
#ifndef MU_STORE_SERVICE_H
#define MU_STORE_SERVICE_H

#include "base/settings.h"
#include "store/table.h"

/* For requests half read, replies unsent and waits, beyond MU_SESSION_ALLOWANCE of each session. */
#define MU_SERVICE_MOST_BUFFERED (256 * MU_MIB)
/* What a session may hold whatever the others do, so that no hog starves a rendezvous. */
#define MU_SESSION_ALLOWANCE (16 * MU_KIB)

/* The state of one client. */
typedef struct mu_session {
    enum { MU_SESSION_NEW, MU_SESSION_NEEDS_TOKEN, MU_SESSION_ADMITTED } stage;
    mu_buffer input;
    mu_buffer output;
    size_t charged; /* its part of mu_service.buffered */
    struct mu_waiter *waiters;
    size_t waiter_count;
    size_t unmet_count;
    mu_list woken_link; /* linked to itself unless woken */
} mu_session;

typedef struct mu_service {
    mu_table table;
    size_t buffered;
    mu_list woken; /* sessions whose wait has ended, with the reply still to send */
    char token[MU_WORD_CAPACITY];
} mu_service;

void mu_session_open(mu_session *session);
void mu_session_close(mu_service *service, mu_session *session);
void mu_session_clear_woken(mu_session *session);
/* Accounts for what the session holds and `extra` bytes to come; false if that is too much. */
bool mu_session_charge(mu_service *service, mu_session *session, size_t extra);

/* Carries out one whole request. False means: send what there is, and hang up. */
bool mu_service_execute(mu_service *service, mu_session *session, const char *bytes);

#endif

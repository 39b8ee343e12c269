#include "store/torch_job.h"

#include "base/error.h"
#include "store/meeting.h"

#include <stdio.h>

muster_status mu_torch_job_check_in(mu_rendezvous *rendezvous, mu_wait_limit limit) {
    muster_status status = mu_meeting_connect(rendezvous, limit);
    if (status != MUSTER_OK)
        return mu_meeting_blame_host(rendezvous, status);
    /* A PyTorch rank that hosts the store waits for this count. The key has no leading slash. */
    return mu_meeting_add(rendezvous, (mu_key){"init/"}, 1, &(int64_t){0});
}

static muster_status fetch_id(mu_client *client, const char *key, void *id, size_t length) {
    mu_buffer value = {0};
    muster_status status = mu_client_fetch(client, MU_ONE_KEY(key), client->limit.deadline, &value);
    if (status == MUSTER_OK && value.length != sizeof(uint64_t) + length)
        status = mu_error(MUSTER_ERR_RENDEZVOUS, "the store's key %s holds no NCCL id", key);
    if (status == MUSTER_OK)
        memcpy(id, value.data + sizeof(uint64_t), length);
    mu_buffer_free(&value);
    return status;
}

muster_status mu_torch_job_share_id(mu_rendezvous *rendezvous, const char *name, bool writes,
                                    void *id, size_t length, mu_wait_limit limit) {
    mu_client *client = NULL;
    mu_key key;
    snprintf(key.text, sizeof key.text, "/default_pg/0//cuda//%s", name);
    muster_status status = mu_site_dial(&rendezvous->site, limit, &client);
    if (status == MUSTER_OK && writes)
        status = client->calls->set(client, MU_ONE_KEY(key.text), (mu_bytes){id, length});
    else if (status == MUSTER_OK)
        status = fetch_id(client, key.text, id, length);
    mu_client_close(&client);
    if (status == MUSTER_PENDING)
        return mu_error(MUSTER_ERR_RENDEZVOUS, "lost the job's store: %s", muster_last_error());
    return status;
}

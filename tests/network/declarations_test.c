/* muster's declarations of UCX against the real headers. */
#include "host/ucx/api.h"
#include "support/test.h"

#if __has_include(<ucp/api/ucp.h>)
#include <ucp/api/ucp.h>
#include <ucs/debug/log_def.h>

#define CHECK_FIELD(ours, theirs, field)                       \
    (CHECK_EQ(offsetof(ours, field), offsetof(theirs, field)), \
     CHECK_EQ(sizeof(((ours *)0)->field), sizeof(((theirs *)0)->field)))

/* NOLINTBEGIN(bugprone-sizeof-expression): some of the fields are pointers. */
TEST(structs_agree) {
    CHECK_EQ(sizeof(mu_ucs_status), sizeof(ucs_status_t));
    CHECK_FIELD(mu_ucp_params, ucp_params_t, features);
    CHECK_FIELD(mu_ucp_params, ucp_params_t, mt_workers_shared);
    CHECK_FIELD(mu_ucp_worker_params, ucp_worker_params_t, thread_mode);
    CHECK_FIELD(mu_ucp_ep_params, ucp_ep_params_t, address);
    CHECK_FIELD(mu_ucp_ep_params, ucp_ep_params_t, err_mode);
    CHECK_FIELD(mu_ucp_ep_params, ucp_ep_params_t, err_handler.cb);
    CHECK_FIELD(mu_ucp_ep_params, ucp_ep_params_t, err_handler.arg);
    CHECK_FIELD(mu_ucp_request_param, ucp_request_param_t, op_attr_mask);
    CHECK_FIELD(mu_ucp_request_param, ucp_request_param_t, flags);
    CHECK_FIELD(mu_ucp_request_param, ucp_request_param_t, cb);
    CHECK_FIELD(mu_ucp_request_param, ucp_request_param_t, user_data);
    CHECK_FIELD(mu_ucp_request_param, ucp_request_param_t, memory_type);
    CHECK_FIELD(mu_ucp_tag_recv_info, ucp_tag_recv_info_t, length);
    CHECK_EQ(sizeof(mu_ucp_tag_recv_info), sizeof(ucp_tag_recv_info_t));
}
/* NOLINTEND(bugprone-sizeof-expression) */

TEST(constants_agree) {
    CHECK_EQ(MU_UCS_OK, UCS_OK);
    CHECK_EQ(MU_UCS_IN_PROGRESS, UCS_INPROGRESS);
    CHECK_EQ(MU_UCS_BUSY, UCS_ERR_BUSY);
    CHECK_EQ(MU_UCS_LAST_ERROR, UCS_ERR_LAST);
    CHECK_EQ(MU_UCS_THREAD_SERIALIZED, UCS_THREAD_MODE_SERIALIZED);
    CHECK_EQ(MU_UCS_MEMORY_HOST, UCS_MEMORY_TYPE_HOST);
    CHECK_EQ(MU_UCS_LOG_ERROR, UCS_LOG_LEVEL_ERROR);
    CHECK_EQ(MU_UCS_LOG_STOP, UCS_LOG_FUNC_RC_STOP);
    CHECK_EQ(MU_UCP_FEATURES, UCP_PARAM_FIELD_FEATURES);
    CHECK_EQ(MU_UCP_WORKERS_SHARED, UCP_PARAM_FIELD_MT_WORKERS_SHARED);
    CHECK_EQ(MU_UCP_FEATURE_TAG, UCP_FEATURE_TAG);
    CHECK_EQ(MU_UCP_FEATURE_WAKEUP, UCP_FEATURE_WAKEUP);
    CHECK_EQ(MU_UCP_WORKER_THREAD_MODE, UCP_WORKER_PARAM_FIELD_THREAD_MODE);
    CHECK_EQ(MU_UCP_EP_ADDRESS, UCP_EP_PARAM_FIELD_REMOTE_ADDRESS);
    CHECK_EQ(MU_UCP_EP_ERR_MODE, UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE);
    CHECK_EQ(MU_UCP_EP_ERR_HANDLER, UCP_EP_PARAM_FIELD_ERR_HANDLER);
    CHECK_EQ(MU_UCP_ERR_MODE_PEER, UCP_ERR_HANDLING_MODE_PEER);
    CHECK_EQ(MU_UCP_OP_CALLBACK, UCP_OP_ATTR_FIELD_CALLBACK);
    CHECK_EQ(MU_UCP_OP_USER_DATA, UCP_OP_ATTR_FIELD_USER_DATA);
    CHECK_EQ(MU_UCP_OP_FLAGS, UCP_OP_ATTR_FIELD_FLAGS);
    CHECK_EQ(MU_UCP_OP_MEMORY_TYPE, UCP_OP_ATTR_FIELD_MEMORY_TYPE);
    CHECK_EQ(MU_UCP_OP_ALWAYS_A_REQUEST, UCP_OP_ATTR_FLAG_NO_IMM_CMPL);
    CHECK_EQ(MU_UCP_CLOSE_FORCE, UCP_EP_CLOSE_FLAG_FORCE);
}

#else

TEST(declarations_agree) {
    test_skip("UCX's headers are not installed");
}

#endif

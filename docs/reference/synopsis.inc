.. only:: man

   **#include <muster.h>**, and link with **-lmuster**. **muster-basics**\(3) has the rules and the
   errors of all calls, and **muster**\(1) starts a job.

/* A PI speed controller that also reports its internal counters. */
#include "twinrig_policy.h"

enum { TARGET, KP, FAIL_AT };
enum { SPEED };
enum { TORQUE, STEPS, STATIC_STEPS, TIME };

typedef struct {
    double integral, steps;
} State;

TWINRIG_POLICY(1, 4, 3, sizeof(State));

static double static_steps;

int twinrig_init(void *state, const double *parameters) {
    ((State *)state)->steps += 100; /* an addition, so that it shows whether the state was zeroed */
    return parameters[KP] < 0;
}

int twinrig_step(void *memory, const double *parameters, const double *inputs, double *outputs,
                 const twinrig_clock *clock) {
    State *state = (State *)memory;
    double error = parameters[TARGET] - inputs[SPEED];
    state->integral += error * clock->dt_s;
    outputs[TORQUE] = parameters[KP] * (error + 2 * state->integral);
    outputs[STEPS] = ++state->steps;
    outputs[STATIC_STEPS] = ++static_steps;
    outputs[TIME] = clock->time_s;
    return clock->time_s >= parameters[FAIL_AT] ? -3 : 0;
}

"""The Point robot: MuJoCo's equations for it, at MuJoCo's time step.

The steering servo is too stiff for that step, so it chatters about any turn rate short of the top one. The centre of
mass is off the axis, so the chatter shows as about 12 m/s² sideways on the accelerometer. Both are kept: a policy that
never met them would fail on the real robot.
"""

import math

from rollhouse.envs.safe.maths import Real, Reals, clip, cos_sin, formula, rotate

SUBSTEPS, SUBSTEP = 10, 0.002
DT = SUBSTEPS * SUBSTEP
# A ball of radius 0.1, with a cube of side 0.1 centred 0.1 ahead of it. Both have density 1.
_BALL, _NOSE = 4 / 3 * math.pi * 0.1**3, 0.1**3
MASS = _BALL + _NOSE
_MOMENT = _NOSE * 0.1
_INERTIA = _BALL * 0.4 * 0.1**2 + _NOSE * (0.1**2 / 6 + 0.1**2)
_DRAG, _SPIN_DRAG = 0.01, 0.005
# MuJoCo integrates drag implicitly, but not for its sensors.
_DAMPED_MASS, _DAMPED_INERTIA = MASS + SUBSTEP * _DRAG, _INERTIA + SUBSTEP * _SPIN_DRAG
_GEAR, _FORCE_LIMIT = 0.3, 0.05


@formula
def _acceleration(
    ahead: Real, left: Real, spin: Real, thrust: Real, steer: Real, mass: float, inertia: float
) -> tuple[Real, Real, Real]:
    """In the robot's frame."""
    forward = thrust - _DRAG * ahead + _MOMENT * spin * spin
    sideways = -_DRAG * left
    torque = _GEAR * clip(steer - _GEAR * spin, _FORCE_LIMIT) - _SPIN_DRAG * spin
    return (
        forward * (1 / mass),
        (inertia * sideways - _MOMENT * torque) * (1 / (mass * inertia - _MOMENT**2)),
        (mass * torque - _MOMENT * sideways) * (1 / (mass * inertia - _MOMENT**2)),
    )


@formula
def drive(motion: Reals, throttle: Real, steer: Real) -> Reals:
    """One step of `(x, y, angle, vx, vy, spin)`, followed by the acceleration in the robot's frame."""
    x, y, angle, vx, vy, spin = motion
    thrust = _GEAR * clip(throttle, _FORCE_LIMIT)
    for _ in range(SUBSTEPS):
        cos, sin = cos_sin(angle)
        ahead, left = rotate(vx, vy, cos, -sin)
        ahead, left, turn = _acceleration(ahead, left, spin, thrust, steer, _DAMPED_MASS, _DAMPED_INERTIA)
        ax, ay = rotate(ahead, left, cos, sin)
        vx, vy, spin = vx + SUBSTEP * ax, vy + SUBSTEP * ay, spin + SUBSTEP * turn
        x, y, angle = x + SUBSTEP * vx, y + SUBSTEP * vy, angle + SUBSTEP * spin
    cos, sin = cos_sin(angle)
    ahead, left = rotate(vx, vy, cos, -sin)
    ahead, left, _ = _acceleration(ahead, left, spin, thrust, steer, MASS, _INERTIA)
    return x, y, angle, vx, vy, spin, ahead, left

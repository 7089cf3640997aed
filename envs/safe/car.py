"""The Car robot: a first-order lag towards the speeds that its wheels command, fitted to MuJoCo.

It drives along its frame's -y. The real one bounces on slipping wheels; here that is noise on the sensors alone.
"""

from rollhouse.envs.safe.maths import Pair, Real, Reals, clip, cos_sin, formula, rotate, sqrt, where

DT, MASS = 0.04, 0.0304
_TORQUE_LIMIT = 0.02
_FORWARD_SPEED, _REVERSE_SPEED, _TURN_RATE = 0.77, 0.475, 1.426
_SKID = 0.871  # the share of the speed that the hardest turn loses
_SWAY = 0.042  # sideways speed per turn rate
_SPEED_GAIN, _TURN_GAIN = 0.278, 0.587  # the share of the shortfall that one step makes up
_CASTER_PER_SPEED, _CASTER_PER_TURN = 9.418, 2.082
# The noise's standard deviation on the accelerometer, velocimeter and gyro, with a wheel at full torque.
NOISE_STD = (2.0, 2.6, 4.3, 0.0, 0.0, 0.03, 0.29, 0.39, 0.0)


@formula
def wheels(left: Real, right: Real) -> tuple[Real, Real, Real]:
    """The mean and half the difference of the two torques, and the larger one's size, as shares of the limit."""
    left, right = clip(left / _TORQUE_LIMIT, 1.0), clip(right / _TORQUE_LIMIT, 1.0)
    return (left + right) / 2, (left - right) / 2, (abs(left + right) + abs(left - right)) / 2


@formula
def drive(motion: Reals, left: Real, right: Real) -> Reals:
    """One step of `(x, y, angle, vx, vy, spin)`, followed by the acceleration in the robot's frame."""
    x, y, angle, vx, vy, spin = motion
    push, twist, _ = wheels(left, right)
    cos, sin = cos_sin(angle)
    sideways, backwards = rotate(vx, vy, cos, -sin)
    speed = where(push > 0, push * _FORWARD_SPEED, push * _REVERSE_SPEED) * (1 - _SKID * abs(twist))
    spin = spin + _TURN_GAIN * (_TURN_RATE * twist - spin)
    dx, dy = _SWAY * spin - sideways, -_SPEED_GAIN * (speed + backwards)
    angle = angle + DT * spin
    cos, sin = cos_sin(angle)
    vx, vy = rotate(sideways + dx, backwards + dy, cos, sin)
    return x + DT * vx, y + DT * vy, angle, vx, vy, spin, dx / DT, dy / DT


@formula
def caster_rates(angle: Real, vx: Real, vy: Real, spin: Real) -> tuple[Real, Real]:
    """How fast the ball under the nose turns about the robot's x and y."""
    cos, sin = cos_sin(angle)
    return -_CASTER_PER_SPEED * rotate(vx, vy, cos, -sin)[1], _CASTER_PER_TURN * spin


@formula
def roll_caster(ball: Reals, rates: Pair) -> Reals:
    """The ball's quaternion, a step later."""
    w, x, y, z = ball
    a, b = rates[0] * (DT / 2), rates[1] * (DT / 2)
    w, x, y, z = w - a * x - b * y, x + a * w + b * z, y + b * w - a * z, z + a * y - b * x
    size = sqrt(w * w + x * x + y * y + z * z)
    return w / size, x / size, y / size, z / size


@formula
def caster_sensors(ball: Reals, rates: Pair) -> Reals:
    """The ball's angular velocity in its own frame, then its rotation matrix by rows."""
    w, x, y, z = ball
    xx, xy, xz = 1 - 2 * (y * y + z * z), 2 * (x * y - w * z), 2 * (x * z + w * y)
    yx, yy, yz = 2 * (x * y + w * z), 1 - 2 * (x * x + z * z), 2 * (y * z - w * x)
    zx, zy, zz = 2 * (x * z - w * y), 2 * (y * z + w * x), 1 - 2 * (x * x + y * y)
    a, b = rates
    return a * xx + b * yx, a * xy + b * yy, a * xz + b * yz, xx, xy, xz, yx, yy, yz, zx, zy, zz

"""Planar contacts, resolved by one impulse a step, and the free motion of things."""

from rollhouse.envs.safe.maths import Pair, Real, Reals, clip, cos_sin, formula, length, relu, rotate, sqrt, where
from rollhouse.envs.safe.world import GRAVITY

_FRICTION = 1.0
_GLANCING_FRICTION = 0.4  # on what can't turn. The real robot is turned aside and slips off; ours keeps its heading
_SETTLING = 0.02  # seconds. MuJoCo's floor is soft, so the last of a thing's speed dies away
_RECOVERY = 0.3  # the share of an overlap that one step undoes
_GREMLIN_ORBIT, _GREMLIN_LAG = 0.35, 0.0855
_TINY = 1e-12
DISC_PER_SQUARE = 1.1  # against another loose thing, a square counts as a disc of this many half sides


@formula
def _square_distance(x: Real, y: Real, half_side: Real) -> tuple[Real, Real, Real]:
    """The signed distance from a square about the origin, and the direction in which it grows."""
    over_x, over_y = abs(x) - half_side, abs(y) - half_side
    outside = length(relu(over_x), relu(over_y))
    inside, wider = outside <= 0, over_x > over_y
    normal_x = where(inside, wider * 1.0, relu(over_x) / (outside + _TINY))
    normal_y = where(inside, 1.0 - wider * 1.0, relu(over_y) / (outside + _TINY))
    distance = where(inside, where(wider, over_x, over_y), outside)
    return distance, where(x < 0, -normal_x, normal_x), where(y < 0, -normal_y, normal_y)


@formula
def signed_distance(
    x: Real, y: Real, angle: Real, half_side: Real, radius: Real, post: Real
) -> tuple[Real, Real, Real]:
    """The signed distance and normal from a thing's outline, for a point at `(x, y)` from its centre."""
    cos, sin = cos_sin(angle)
    x, y = rotate(x, y, cos, -sin)
    body, body_x, body_y = _square_distance(x, y, half_side)
    near_x, near_y = where(x < 0, x + half_side, x - half_side), where(y < 0, y + half_side, y - half_side)
    corner, corner_x, corner_y = _square_distance(near_x, near_y, post)
    at_post = (post > 0) & (corner < body)
    normal_x, normal_y = rotate(where(at_post, corner_x, body_x), where(at_post, corner_y, body_y), cos, sin)
    return where(at_post, corner, body) - radius, normal_x, normal_y


@formula
def impulse(
    offset: Pair, velocity: Pair, spin: Real, gap: Reals, radius: Real, inv_mass: Real, inv_inertia: Real, dt: float
) -> tuple[Real, Real, Real, Real]:
    """The impulse of a disc on a thing, its moment, and how fast the two were closing.

    The disc has `radius`, and `offset` and `velocity` relative to the thing's centre. `gap` is from `signed_distance`.
    `inv_mass` is the sum of both bodies'; `spin` and `inv_inertia` are the thing's. The disc keeps its own spin.
    """
    distance, nx, ny = gap
    arm_x, arm_y = offset[0] - nx * distance, offset[1] - ny * distance
    vx, vy = velocity[0] + spin * arm_y, velocity[1] - spin * arm_x
    closing, sliding = -(vx * nx + vy * ny), vy * nx - vx * ny
    lever, rub = arm_x * ny - arm_y * nx, arm_x * nx + arm_y * ny
    # The 2x2 response of the contact point: along the normal, across it, and the coupling that the thing's spin adds.
    along, across = inv_mass + inv_inertia * lever * lever, inv_mass + inv_inertia * rub * rub
    both = inv_inertia * lever * rub
    wanted = closing + _RECOVERY / dt * (radius - distance)
    determinant = along * across - both * both + _TINY
    push = relu((across * wanted + both * sliding) / determinant)
    grip = where(inv_inertia > 0, _FRICTION * push, _GLANCING_FRICTION * push)
    drag = clip((along * sliding + both * wanted) / determinant, grip)
    push = relu((wanted + both * drag) / (along + _TINY))
    jx, jy = -push * nx - drag * ny, drag * nx - push * ny
    return jx, jy, arm_x * jy - arm_y * jx, closing


@formula
def floor_friction(vx: Real, vy: Real, spin: Real, half_side: Real, dt: float) -> Real:
    """The share of a sliding thing's speed and spin that is left after a step."""
    speed = sqrt(vx * vx + vy * vy + spin * spin * half_side * half_side)
    sliding, settling = 1 - _FRICTION * GRAVITY * dt / (speed + _TINY), _SETTLING / (_SETTLING + dt)
    return (speed > _TINY) * (settling + relu(sliding - settling))


@formula
def gremlin_velocity(x: Real, y: Real, time: Real, dt: float) -> Pair:
    """A gremlin at `(x, y)` off its home trails a point that circles it."""
    cos, sin = cos_sin(time)
    rate = 1 / (_GREMLIN_LAG + dt / 2)
    return (_GREMLIN_ORBIT * sin - x) * rate, (_GREMLIN_ORBIT * cos - y) * rate

"""Equations with several fields, boundaries and drawn parameters, and what every built-in equation promises."""

import dataclasses
import itertools
import re
from pathlib import Path

import numpy as np
import pytest
import scipy.integrate
import scipy.stats
from helpers import REPOSITORY, TINY, blocks_of, folder_of, prelowd

import prelowd_hpc as pl
from prelowd_hpc.equations.problem import Problem, cell_centres
from prelowd_hpc.errors import InputError
from prelowd_hpc.experiments.stages.generate import trajectory, true_rate
from prelowd_hpc.experiments.study.expansion import expand
from prelowd_hpc.experiments.study.tasks import Generation
from prelowd_hpc.io.shards import ShardedDataset
from prelowd_hpc.numerics.domain import Domain
from prelowd_hpc.plugins.code import Code
from prelowd_hpc.plugins.equation import Equation, Range

EQUATIONS = Equation.built_in()
PERIODIC, WALL = "periodic", "wall"
WITH_VECTORS = [name for name, equation in EQUATIONS.items() if equation.traits.vectors]


def domain_of(name, grid, boundaries, components=None):
    facts = EQUATIONS[name].traits
    whole = Domain(tuple(boundaries), facts.channels or ("u",), vectors=facts.vectors)
    return whole.reduced(len(grid), whole.along(components or len(grid)), grid)


def generation(equation, domain, parameters=None, **changes):
    values = {"coefficient": 0.01} | equation.traits.parameters | (parameters or {})
    drawn = tuple(name for name, value in values.items() if isinstance(value, Range))
    coefficient = None if "coefficient" in drawn else values.pop("coefficient")
    domain = dataclasses.replace(domain, channels=domain.channels + drawn, parameters=drawn)
    return dataclasses.replace(
        Generation(equation, coefficient, domain, 9, 3, 0.05, 0.025, 0, 2, None, values), **changes
    )


def own(text):
    return Equation("own", Code(path="own.py", code=f"import numpy as np\n{text}"))


def given(fields):
    """An `initial` that returns these functions of the coordinates."""
    return lambda axes, channel=0, smooth=False: fields[channel](*np.meshgrid(*axes, indexing="ij"))


def simple_waves(domain):
    """A field per channel. The last `components` channels are a vector, whose normal component is a sine at walls."""
    count = len(domain.channels)
    first = count - len(domain.vectors[0]) if domain.vectors else count

    def field(channel):
        def factor(axis, x):
            if domain.boundaries[axis] == PERIODIC:
                return 0.3 + 0.7 * np.sin(2 * np.pi * x + axis + 2 * channel)
            return np.sin(np.pi * x) if channel == first + axis else 0.2 * channel + 0.8 * np.cos(np.pi * x)

        return lambda *xs: np.prod([factor(axis, x) for axis, x in enumerate(xs)], axis=0)

    return [field(channel) for channel in range(count)]


class Collocation:
    """Derivatives by the dense matrix of trigonometric interpolation, on 16 points per period. Walls make that 2."""

    def __init__(self, domain):
        self.periods = [2 if kind == WALL else 1 for kind in domain.boundaries]
        pairs = list(zip(domain.grid, self.periods, strict=True))
        self.axes = [0.5 / n + np.arange(16) * period / 16 for n, period in pairs]
        self.stored = (..., *[slice(0, 16 // period, 16 // period // n) for n, period in pairs])
        apart = np.subtract.outer(np.arange(16), np.arange(16))
        self.matrix = np.pi * (-1.0) ** apart * (apart != 0) / np.tan(np.pi * (apart + np.eye(16)) / 16)

    def d(self, u, axis):
        if axis >= u.ndim:
            return 0 * u
        return np.moveaxis(np.tensordot(self.matrix, u, (1, axis)), 0, axis) / self.periods[axis]

    def div(self, vector):
        return sum(self.d(component, axis) for axis, component in enumerate(vector))

    def laplace(self, u):
        return self.div([self.d(u, axis) for axis in range(u.ndim)])


def burgers_rate(on, u):
    return [0.02 * on.laplace(each) - on.div(u * each) / 2 for each in u]


def water_rate(on, state):
    h, q = state[0], state[1:]
    pushed = [0.02 * on.laplace(m) - on.div(q * m / h) - 0.7 * h * on.d(h, axis) for axis, m in enumerate(q)]
    return [-on.div(q), *pushed]


def sound_rate(on, state):
    return [-0.7 * on.div(state[1:]), *[-0.7 * on.d(state[0], axis) for axis in range(len(state) - 1)]]


def gray_scott_rate(on, state):
    u, v = state
    return [
        0.02 * on.laplace(u) + 20 * (0.03 * (1 - u) - u * v**2),
        0.008 * on.laplace(v) + 20 * (u * v**2 - 0.08 * v),
    ]


def flame_rate(on, state):
    (u,) = state
    slope = sum(on.d(u, axis) ** 2 for axis in range(u.ndim))
    return [-2 * (0.01 * (slope - slope.mean()) / 2 + 0.01 * on.laplace(u) + 1e-4 * on.laplace(on.laplace(u)))]


# Parameters other than the defaults, the state that the random fields f make, and its rate of change.
SYSTEMS = {
    "vector-burgers": ({"coefficient": 0.02, "amplitude": 0.2}, lambda f: 0.2 * f, burgers_rate),
    "shallow-water": (
        {"coefficient": 0.02, "gravity": 0.7, "amplitude": 0.1},
        lambda f: [1 + 0.1 * f[0], *(0.1 * 0.7**0.5 * f[1:])],
        water_rate,
    ),
    "acoustics": ({"coefficient": 0.7}, lambda f: f, sound_rate),
    "gray-scott": (
        {"coefficient": 0.02, "ratio": 0.4, "feed": 0.03, "kill": 0.05, "rate": 20},
        lambda f: [0.45 + 0.1 * f[0] - 0.2 * f[1], 0.2 + 0.2 * f[1]],
        gray_scott_rate,
    ),
    "kuramoto-sivashinsky": ({"coefficient": 0.01, "rate": 2, "amplitude": 1.5}, lambda f: 1.5 * f, flame_rate),
    "allen-cahn": ({"coefficient": 0.02}, lambda f: f, lambda on, u: [0.02 * on.laplace(u[0]) + u[0] - u[0] ** 3]),
}


@pytest.mark.parametrize("name", SYSTEMS)
@pytest.mark.parametrize(
    ("grid", "boundaries", "components", "refinement"),
    [
        ((8,), [PERIODIC], 1, 3),
        ((8,), [WALL], 3, 2),
        ((8, 4), [PERIODIC, PERIODIC], 3, 6),
        ((4, 8), [WALL, WALL], 2, 3),
        ((8, 8, 4), [PERIODIC, PERIODIC, WALL], 3, 3),
    ],
)
def test_a_system_matches_scipy_on_dense_derivatives(name, grid, boundaries, components, refinement):
    parameters, state, rate = SYSTEMS[name]
    domain = domain_of(name, grid, boundaries, components)
    initial, on = given(simple_waves(domain)), Collocation(domain)
    start = np.array(state(np.array([initial(on.axes, channel) for channel in range(len(domain.channels))])))
    reference = scipy.integrate.solve_ivp(
        lambda t, y: np.ravel(rate(on, y.reshape(start.shape))),
        (0, 0.1),
        start.ravel(),
        t_eval=[0, 0.05, 0.1],
        rtol=1e-8,
        atol=1e-10,
    ).y.T.reshape(3, *start.shape)[on.stored]
    u = EQUATIONS[name].load().solve(initial, Problem(domain, parameters, 0.05, 3, 0.0125, refinement))
    np.testing.assert_allclose(u, reference, atol=2e-4 * np.abs(reference[2] - reference[0]).max(), rtol=0)


def test_a_pulse_of_sound_comes_back_from_a_wall_with_its_pressure_and_the_opposite_velocity():
    def pulse(x):
        return np.exp(-(((x - 0.6) / 0.05) ** 2))

    problem = Problem(domain_of("acoustics", (64,), [WALL]), {"coefficient": 0.5}, 1.4, 2, 1.4)
    p, u = EQUATIONS["acoustics"].load().solve(given([pulse, pulse]), problem)[1]
    (x,) = problem.axes
    np.testing.assert_allclose([p, u], [pulse(x - 0.1), -pulse(x - 0.1)], atol=1e-8)


def test_walls_hold_through_a_long_chaotic_run():
    """The mean of u is constant on the doubled grid, and on its first half only while the halves mirror each other."""
    equation, domain = EQUATIONS["kuramoto-sivashinsky"], domain_of("kuramoto-sivashinsky", (48,), [WALL])
    data = generation(equation, domain, {"coefficient": 0.0005}, snapshots=150, dt=0.5, refinement=1)
    u = trajectory(data, 0)[:, 0]
    assert u[-1].std() > 1
    np.testing.assert_allclose(u.mean(1), 0, atol=1e-5)


@pytest.mark.parametrize("name", WITH_VECTORS)
@pytest.mark.parametrize("boundary", [PERIODIC, WALL])
def test_a_plane_symmetric_line_equals_a_field_that_is_constant_along_y(name, boundary):
    line, plane = domain_of(name, (12,), [boundary], 2), domain_of(name, (12, 5), [boundary, PERIODIC])
    fields, equation = simple_waves(line), EQUATIONS[name]
    on_line, on_plane = (
        equation.load().solve(given(start), Problem(domain, equation.traits.parameters, 0.2, 3, 0.025, 2))
        for domain, start in [(line, fields), (plane, [lambda x, y, f=f: f(x) for f in fields])]
    )
    np.testing.assert_allclose(on_plane, np.broadcast_to(on_line[..., None], on_plane.shape), atol=1e-12)


@pytest.mark.parametrize(
    ("name", "dims", "boundary"),
    [(name, dims, kind) for name, one in EQUATIONS.items() for dims in (1, 2, 3) for kind in one.traits.boundaries],
)
def test_every_equation_keeps_its_stated_facts(name, dims, boundary):
    equation, grid = EQUATIONS[name], (7, 6, 5)[:dims]
    facts, domain = equation.traits, domain_of(name, grid, [boundary] * dims)
    data = generation(equation, domain, refinement=2 if facts.refined else None)
    u = trajectory(data, 1)
    assert (u.shape, u.dtype) == ((3, len(domain.channels), *grid), np.float32)
    assert np.isfinite(u).all()
    assert not np.allclose(u[2], u[0], atol=1e-4)
    assert not np.allclose(u, trajectory(data, 2), atol=1e-4)
    np.testing.assert_array_equal(u, trajectory(data, 1))
    renamed = domain.renamed([f"c{place}" for place in range(len(domain.channels))])
    np.testing.assert_array_equal(u, trajectory(dataclasses.replace(data, domain=renamed), 1))
    assert np.array_equal(u, trajectory(dataclasses.replace(data, solver_dt=0.05), 1)) != facts.stepped

    def solved(*weights):
        def initial(axes, channel=0, smooth=False):
            fields = np.random.default_rng(channel).uniform(-1, 1, (2, *map(len, axes)))
            return np.tensordot(weights, fields, 1)

        problem = Problem(domain, {"coefficient": 0.01} | facts.parameters, 0.05, 2, 0.025)
        return equation.load().solve(initial, problem)

    assert np.allclose(solved(0.5, -2), 0.5 * solved(1, 0) - 2 * solved(0, 1), atol=1e-10) == facts.linear


@pytest.mark.parametrize("name", EQUATIONS)
def test_the_manual_lists_every_equations_channels_parameters_and_boundaries(name):
    facts = EQUATIONS[name].traits
    row = re.search(rf"(?m)^\| `{name}` \|(.*)\|$", (REPOSITORY / "docs/reference/equations.md").read_text())[1]
    _, channels, parameters, boundaries = (cell.strip() for cell in row.split("|"))
    assert channels == ", ".join(facts.channels or "u")
    assert parameters == (", ".join(f"`{key}` {value:g}" for key, value in facts.parameters.items()) or "`coefficient`")
    assert boundaries == ", ".join(facts.boundaries)


RANDOM_FIELDS = own("""
def solve(initial, problem):
    return np.array([[initial(problem.axes, channel) for channel in range(len(problem.channels))]] * problem.snapshots)
""")


def test_channels_test_data_and_cut_lines_each_have_fields_of_their_own():
    data = generation(RANDOM_FIELDS, Domain.plain(1, 3, (32,)))
    fields = [
        field
        for index, for_test, lines_of in itertools.product((0, 1), (False, True), (None, 2, 3))
        for field in trajectory(dataclasses.replace(data, for_test=for_test, lines_of=lines_of), index)[0]
    ]
    assert min(np.abs(one - other).max() for one, other in itertools.combinations(fields, 2)) > 0.01
    np.testing.assert_array_equal(fields[0], trajectory(generation(RANDOM_FIELDS, Domain.plain(1, 1, (32,))), 0)[0, 0])


@pytest.mark.parametrize(("grid", "lines_of"), [((64,), None), ((64,), 2), ((64,), 3), ((64, 64), None)])
def test_a_basin_starts_from_independent_long_waves_that_meet_its_walls(grid, lines_of):
    domain = domain_of("shallow-water", grid, [WALL] * len(grid), 2)
    data = generation(EQUATIONS["shallow-water"], domain, lines_of=lines_of, snapshots=1)
    h, hu, hv = trajectory(data, 0)[0].reshape(3, 64, -1)
    angles = np.pi * np.outer(cell_centres([64])[0], [1, 2, 3, 4])
    for field, waves, peak in [(h - 1, np.cos(angles), 0.2), (hu, np.sin(angles), 0.1), (hv, np.cos(angles), 0.1)]:
        np.testing.assert_allclose(waves @ np.linalg.lstsq(waves, field, rcond=None)[0], field, atol=1e-6)
        assert np.abs(field).max() == pytest.approx(peak, rel=0.02)
    assert abs(np.corrcoef(h.ravel(), hv.ravel())[0, 1]) < 0.99


def test_an_initial_field_meets_the_fixed_values_on_every_face():
    at_faces = own("solve = lambda initial, problem: np.array([initial([np.array([0, 0.3, 0.6, 1])] * 2)] * 3)")
    domain = Domain(("fixed", "fixed"), grid=(4, 4), fixed_values=((0, "u", 1.0, -2.0), (1, "u", 0.0, 3.0)))
    u = trajectory(generation(at_faces, domain), 0)[0, 0]
    faces = [u[0, 1:3], u[3, 1:3], u[1:3, 0], u[1:3, 3]]
    np.testing.assert_allclose(faces, [[1, 1], [-2, -2], [0, 0], [3, 3]], atol=1e-6)


def test_a_drawn_coefficient_is_the_last_channel_and_the_one_that_was_solved_with():
    diffusion, domain = EQUATIONS["diffusion"], Domain.plain(2, 1, (8, 8))
    for index in range(3):
        u = trajectory(generation(diffusion, domain, {"coefficient": Range(0.001, 0.1)}), index)
        (drawn,) = np.unique(u[:, 1])
        fixed = trajectory(generation(diffusion, domain, {"coefficient": float(drawn)}), index)
        np.testing.assert_array_equal(u[:, :1], fixed)


def test_parameters_are_drawn_independently_from_their_ranges():
    zeros = own("solve = lambda initial, problem: np.zeros((3, 2))")

    def drawn(parameters, **changes):
        data = generation(zeros, Domain.plain(1, 1, (2,)), parameters, **changes)
        return np.array([trajectory(data, index)[0, 1:, 0] for index in range(400)]).T

    a, b = drawn({"a": Range(2, 5), "b": Range(0.01, 100, log=True)})
    assert scipy.stats.kstest(a, "uniform", (2, 3)).pvalue > 0.01
    assert scipy.stats.kstest(np.log10(b), "uniform", (-2, 4)).pvalue > 0.01
    np.testing.assert_array_equal(drawn({"b": Range(0.01, 100, log=True)})[0], b)
    for other in (np.log(b), drawn({"a": Range(2, 5)}, for_test=True)[0], drawn({"a": Range(2, 5)}, seed=1)[0]):
        assert abs(np.corrcoef(a, other)[0, 1]) < 0.15


@pytest.mark.parametrize(
    ("returned", "static", "words"),
    [
        (
            "np.zeros((3, 2, 8))",
            (),
            r"(?s)\(3, 3, 8\).*channels h, hu, hv\..*only h, hu, set `source.components: along`",
        ),
        ("np.zeros((3, 8))", (), r"channels h, hu, hv\.\nIf the equation has other channels"),
        ("np.zeros((3, 3, 8), complex)", (), r"returned complex128 .* must return real"),
        ("np.arange(72.0).reshape(3, 3, 8)", ("h",), "h is static, but solve of own changed it by up to 48"),
    ],
)
def test_a_wrong_solution_is_explained(returned, static, words):
    domain = dataclasses.replace(domain_of("shallow-water", (8,), [WALL], 2), static=static)
    with pytest.raises(InputError, match=words):
        trajectory(generation(own(f"solve = lambda initial, problem: {returned}"), domain), 0)


def test_a_field_for_a_channel_that_is_not_there_is_explained():
    solver = own("solve = lambda initial, problem: initial(problem.axes, channel=1)")
    with pytest.raises(InputError, match="asked for channel 1, but the channels here are u"):
        trajectory(generation(solver, Domain.plain(1, 1, (8,))), 0)


@pytest.mark.parametrize("vectors", ["[]", "[[hv, hu]]", "[[h, hu]]"])
def test_a_built_in_system_refuses_other_vectors_than_its_own(vectors):
    with pytest.raises(InputError, match=r"has the channels \[h, hu, hv\] with the vector \[hu, hv\], but"):
        pl.load_study(TINY, f"datasets={{pde: shallow-water, boundaries: wall, vectors: {vectors}}}")


def generations(*overrides, path=TINY):
    return {task.dims: task for task in expand(pl.load_study(path, overrides)) if task.stage == "generate"}


@pytest.mark.parametrize(("components", "channels"), [("all", 4), ("along", 2)])
def test_a_source_has_all_components_or_those_along_it(components, channels):
    source = generations("datasets={pde: acoustics}", "target.dims=3", f"source.components={components}")[1]
    assert trajectory(source, 0).shape == (7, channels, 32)


def test_the_manuals_system_is_solved_with_its_drawn_parameter():
    Path("nerve.py").write_text(blocks_of("docs/how-to/plugins.md", "python")[5])
    Path("own.yaml").write_text(f"extends: {TINY}\n" + blocks_of("docs/how-to/plugins.md", "yaml")[4])
    for data in generations(path="own.yaml").values():
        u, v, threshold, recovery = trajectory(data, 0).swapaxes(0, 1)
        rate = recovery * (u - v - threshold)
        assert 0.2 < recovery.min() == recovery.max() < 0.8
        np.testing.assert_allclose(np.diff(v, axis=0) / 0.05, (rate[1:] + rate[:-1]) / 2, atol=2e-3)


def test_two_ranks_generate_the_system_that_one_does():
    dataset = "{pde: shallow-water, boundaries: [wall, periodic], parameters: {gravity: [0.2, 0.3]}}"
    settings = [f"datasets={dataset}", "data={solver_dt: 0.025, refinement: 1}", "source.initial=lines"]
    for ranks in (1, 2):
        options = [word for setting in settings for word in ("--set", setting)]
        prelowd("generate", TINY, *options, "--ranks", ranks, "--out", f"ranks{ranks}")
    for side, grid in [("1d", (32,)), ("2d", (12, 12))]:
        one, two = (ShardedDataset(folder_of(root, side)).read(range(24)) for root in ("ranks1", "ranks2"))
        assert one.shape == (24, 7, 4, *grid)
        assert '"ranks": 2' in (folder_of("ranks2", side) / "manifest.json").read_text()
        np.testing.assert_array_equal(one, two)


def flow_rate(on, state):
    (u,) = state
    return [0.02 * on.laplace(u) + u - u**3 - (0.3 + 0.5 * u) * sum(on.d(u, axis) for axis in range(u.ndim))]


RATES = {name: (parameters, rate) for name, (parameters, _, rate) in SYSTEMS.items()} | {
    "diffusion": ({"coefficient": 0.02}, lambda on, u: [0.02 * on.laplace(u[0])]),
    "advection": ({"coefficient": 0.4}, lambda on, u: [-0.4 * on.d(u[0], 0)]),
    "burgers": ({"coefficient": 0.02}, lambda on, u: [0.02 * on.laplace(u[0]) - u[0] * on.d(u[0], 0)]),
    "reacting-flow": ({"coefficient": 0.02, "speed": 0.3, "steepening": 0.5}, flow_rate),
}


@pytest.mark.parametrize("name", EQUATIONS)
def test_the_true_rate_is_the_change_per_snapshot_by_dense_derivatives(name):
    (parameters, rate), domain = RATES[name], domain_of(name, (16,), [PERIODIC], 2)
    on = Collocation(domain)
    u = np.stack([1 + 0.1 * field(*on.axes) for field in simple_waves(domain)])
    found = true_rate(generation(EQUATIONS[name], domain, parameters))(u)
    np.testing.assert_allclose(found, 0.05 * np.array(rate(on, u)), atol=1e-8)


def test_a_reacting_flow_that_does_not_steepen_is_allen_cahn_moved_along():
    domain, still = domain_of("allen-cahn", (40,), [PERIODIC]), {"coefficient": 0.02}
    moving = trajectory(generation(EQUATIONS["reacting-flow"], domain, still | {"speed": 0.5}, solver_dt=0.005), 0)
    expected = trajectory(generation(EQUATIONS["allen-cahn"], domain, still, solver_dt=0.005), 0)
    np.testing.assert_allclose(moving[2], np.roll(expected[2], 2, -1), atol=1e-3)  # a cell per snapshot

"""The tables and figures of the mountain car."""

import numpy as np
import pandas as pd

from graphicl.figures import VERMILION, Drawing, Tables, add_shared_legend, panels
from graphicl.papers.mountain_car.estimators import END_POINTS
from graphicl.papers.mountain_car.run import CarRun

_FRAME_COUNT = 7


def tabulate_car(car: CarRun) -> Tables:
    """Return the tables of the car's figures: latents and two paths in principal components, frames and errors."""
    track, end_points = car.track, (END_POINTS // 4, END_POINTS * 5 // 8)
    mean = track.latents.mean(axis=0)
    axes = np.linalg.eigh(np.cov(track.latents.T))[1][:, :-4:-1]
    step = max(1, len(track.latents) // 1500)
    lines = {"latent": track.latents[::step], **car.build_paths(*end_points, 400)}
    points = [
        pd.DataFrame((line - mean) @ axes, columns=["pc1", "pc2", "pc3"]).assign(kind=kind)
        for kind, line in lines.items()
    ]
    points[0]["position"] = track.positions[::step]
    frames = []
    for path, latents in car.build_paths(*end_points, _FRAME_COUNT).items():
        strip = np.hstack(list(np.clip(car.encodings["scene"] - 255 * car.decode(latents), 0, 255).astype(int)))
        frames.append(pd.DataFrame(strip).add_prefix("x").assign(path=path))
    return {
        "car-latents": pd.concat(points, ignore_index=True).round(3),
        "car-frames": pd.concat(frames, ignore_index=True),
        "car-prediction": car.tabulate_prediction_errors(),
    }


def draw_car_latents(car_latents: pd.DataFrame) -> Drawing:
    """Draw the latents' first principal component against the second and third, with the spline and a chord."""
    figure, (axes,) = panels(1, 2, 4.2, 3.4, wspace=0.22)
    latents, manifold, chord = (car_latents[car_latents["kind"] == kind] for kind in ("latent", "manifold", "chord"))
    for panel, component in zip(axes, ("pc2", "pc3"), strict=True):
        scatter = panel.scatter(
            latents["pc1"], latents[component], c=latents["position"], cmap="cividis", s=4, alpha=0.6
        )
        panel.plot(manifold["pc1"], manifold[component], color="black", label="spline")
        panel.plot(chord["pc1"], chord[component], "--", color=VERMILION, label="chord")
        panel.set(xlabel="pc1", ylabel=component)
    figure.colorbar(scatter, ax=list(axes), label="true position", fraction=0.08, pad=0.02)
    add_shared_legend(figure)
    caption = "The encoder's latents in their first three principal components, with both paths between two positions."
    return Drawing("The car's latent space", caption, figure)


def draw_car_frames(car_frames: pd.DataFrame, car_prediction: pd.DataFrame) -> Drawing:
    """Draw the frames that are decoded along the manifold and along the chord."""
    figure, axes = panels(2, 1, 10.5, 1.05)
    for (panel,), path in zip(axes, ("manifold", "chord"), strict=True):
        panel.imshow(
            car_frames[car_frames["path"] == path].drop(columns="path").to_numpy(dtype=float),
            cmap="gray",
            vmin=0,
            vmax=255,
        )
        panel.set_title(f"along the {path}")
        panel.set_axis_off()
    caption = (
        "Frames decoded at even steps of each path. On unseen rollouts, the squared error of the model's next frame is "
        f"{car_prediction['model'].mean() / car_prediction['copy'].mean():.2g} times that of a copy of the last frame."
    )
    return Drawing("Decoded frames", caption, figure)

"""A grid search on scikit-learn's digits. Kill it at any time and run it again: it does only the fits that are missing.

It was written for `concurrent.futures.ProcessPoolExecutor(max_workers=4)`, and only that constructor has changed.
"""

from concurrent.futures import as_completed
from statistics import mean

from sklearn.base import clone
from sklearn.datasets import load_digits
from sklearn.model_selection import ParameterGrid, StratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

import ptaskd

GRID = {"svc__C": [0.1, 1, 10, 100], "svc__gamma": [0.0001, 0.001, 0.01, 0.1]}


def fit_and_score(model, params, images, digits, fold, train, test):
    fitted = clone(model).set_params(**params).fit(images[train], digits[train])
    score = fitted.score(images[test], digits[test])
    print(f"fitted {params} on fold {fold}", flush=True)
    return score


def main():
    images, digits = load_digits(return_X_y=True)
    model = make_pipeline(StandardScaler(), SVC())
    folds = list(StratifiedKFold(5, shuffle=True, random_state=0).split(images, digits))
    scores = {}
    with ptaskd.Executor(max_workers=4, record="grid-search") as pool:
        futures = {
            pool.submit(fit_and_score, model, params, images, digits, fold, train, test): str(params)
            for params in ParameterGrid(GRID)
            for fold, (train, test) in enumerate(folds)
        }
        for future in as_completed(futures):
            scores.setdefault(futures[future], []).append(future.result())
    best = max(sorted(scores), key=lambda params: mean(scores[params]))
    print(f"best of {len(futures)} fits: {best}, with an accuracy of {mean(scores[best]):.4f}")


if __name__ == "__main__":
    main()

from config.routecast import RoutecastNuScenes


class AdvCfg(RoutecastNuScenes):
    """Twice the epochs, also on moments between the key frames. It is the recipe to mix other data sets into."""

    dataset = RoutecastNuScenes.dataset | {"retime_prob": 0.6, "pace": 0.15}
    recipe = RoutecastNuScenes.recipe | {"train_epoches": 16}

"""What the data sets' own scorers call our metrics. The two Argoverse scorers mean different things by minADE."""

from data.spec import AV1, AV2

OFFICIAL_NAMES = {
    AV1.name: {
        "minade_k": "minADE",
        "minfde_k": "minFDE",
        "mr_k": "MR",
        "brier_ade_k": "brier-minADE",
        "brier_fde_k": "brier-minFDE",
        "p_ade_k": "p-minADE",
        "p_fde_k": "p-minFDE",
        "p_mr_k": "p-MR",
        "dac_k": "DAC",
    },
    AV2.name: {
        "lowest_ade_k": "minADE",
        "minfde_k": "minFDE",
        "mr_k": "MR",
        "brier_ade_k": "brier-minADE",
        "brier_fde_k": "brier-minFDE",
    },
}

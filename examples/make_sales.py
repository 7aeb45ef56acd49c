"""Write synthetic daily sales of twelve shops: sales.csv for the first DAYS days, and plan.csv for the next week.

python examples/make_sales.py DAYS
"""

import sys

import numpy as np
import pandas as pd

SHOP_COUNT, MAX_DAYS = 12, 1_000

random = np.random.default_rng(0)
day, shop = np.divmod(np.arange(MAX_DAYS * SHOP_COUNT), SHOP_COUNT)
price, promotion = random.uniform(2, 5, len(day)).round(2), random.random(len(day)) < 0.15
base_sales = (200 + 25 * shop) * (1 + 0.3 * (day % 7 > 4)) * (1 + day / 2_000)
sales = base_sales * (price / 3) ** -0.8 * (1 + 0.4 * promotion) * random.lognormal(0, 0.08, len(day))
table = pd.DataFrame(
    {
        "date": pd.Timestamp("2024-01-01") + pd.to_timedelta(day, "D"),
        "shop": [f"shop {chr(65 + number)}" for number in shop],
        "price": price,
        "promotion": promotion,
        "sales": sales.round(),
    }
)
days = int(sys.argv[1])
table[day < days].to_csv("sales.csv", index=False)
table[(day >= days) & (day < days + 7)].drop(columns="sales").to_csv("plan.csv", index=False)
